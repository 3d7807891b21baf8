"""The formatting of a diagram as equations."""

from rnn_track.sysid.modular.diagram import Chain, Node


def format_number(value: float) -> str:
    return f"{value:.4g}".replace("-", "−")


def format_transfer_function(node: Node) -> tuple[str, str] | None:
    """Return the numerator and denominator of a linear block in s, or None for any other block."""
    values = node.parameters
    if node.kind == "integrator":
        return "1", "s"
    if "time" not in values:
        return None
    time = values["time"]
    numerator = "1"
    if "lead" in values:
        numerator = _format_sum(["1", f"{format_number(values['lead'])} s"])
    if node.kind == "first_order":
        return numerator, f"1 + {format_number(time)} s"
    linear_coefficient = format_number(2 * values["damping"] * time)
    denominator = f"1 + {linear_coefficient} s + {format_number(time**2)} s²"
    if "lag" in values:
        denominator = f"({denominator})(1 + {format_number(values['lag'])} s)"
    return numerator, denominator


def format_equations(
    chain: Chain, inputs: list[str], output: str, first_index: int = 1
) -> list[str]:
    """Return one line for each block, with the signals named x1, x2, … from `first_index` on."""
    lines: list[str] = []
    signal_names = {*inputs, *(f"{name}⁺" for name in inputs)}
    prefix = "x"
    while any(
        name.startswith(prefix) and name[len(prefix) :].isdigit() for name in [*inputs, output]
    ):
        prefix += "x"

    def define_signal(expression: str) -> str:
        name = f"{prefix}{first_index + len(lines)}"
        lines.append(f"{name} = {expression}")
        signal_names.add(name)
        return name

    def merge_terms(terms: list[str]) -> str:
        """Return the name of a signal that equals the sum of `terms`."""
        if len(terms) == 1 and terms[0] in signal_names:
            return terms[0]
        return define_signal(_format_sum(terms or ["0"]))

    def format_chain(subchain: Chain, terms: list[str]) -> list[str]:
        """Signals are lists of terms, so that gains and sums need no separate lines."""
        for node in subchain:
            if node.kind == "input":
                terms = [inputs[node.channel] + "⁺" * node.direct]
            elif node.kind == "offset":
                terms = [*terms, format_number(node.parameters["offset"])]
            elif node.kind == "gain":
                terms = [f"{format_number(node.parameters['gain'])} {merge_terms(terms)}"]
            elif node.kind == "parallel":
                incoming = [merge_terms(terms)] if terms else []
                terms = [
                    term for branch in node.branches for term in format_chain(branch, incoming)
                ]
            elif node.kind == "feedback":
                forward_path, feedback_path = node.branches
                index = len(lines)
                junction = define_signal(_format_sum(terms or ["0"]))
                terms = [merge_terms(format_chain(forward_path, [junction]))]
                lines[index] = _format_sum([lines[index], *format_chain(feedback_path, terms)])
                lines[index] += "    (fed back one sample late)"
            else:
                terms = [define_signal(_format_block(node, merge_terms(terms)))]
        return terms

    result = _format_sum(format_chain(chain, []))
    return [*lines, f"{output} = {result}"]


def _format_block(node: Node, argument: str) -> str:
    if fraction := format_transfer_function(node):
        numerator, denominator = (f"({part})" if " " in part else part for part in fraction)
        return f"{numerator} / {denominator} · {argument}"
    if node.kind == "dead_time":
        return f"{argument}(t − {format_number(node.parameters['delay'])})"
    keywords = (f"{name}={format_number(value)}" for name, value in node.parameters.items())
    return f"{node.kind}({', '.join([argument, *keywords])})"


def _format_sum(terms: list[str]) -> str:
    signed = (f" − {term[1:]}" if term.startswith("−") else f" + {term}" for term in terms[1:])
    return terms[0] + "".join(signed)
