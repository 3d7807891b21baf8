"""The checkpoint of the searches, one for each output, as a JSON file."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rnn_track.errors import InputError
from rnn_track.serialization import SEARCH_FORMAT, atomic_write
from rnn_track.sysid.modular.diagram import deserialize_chain, iterate_nodes, serialize_chain
from rnn_track.sysid.modular.estimation import FitResult
from rnn_track.sysid.modular.search import ISLAND_COUNT, DiagramPopulation, GeneticSearch

FILE_NAME = "search.json"
MAX_BYTES = 200_000_000

# The stored key of each field of `FitResult`, in the order of the fields.
_MEMBER_KEYS = ("chain", "gain", "offset", "error", "held_out", "correlation", "size")


def save_searches(path: Path, searches: list[GeneticSearch]) -> None:
    states = [_serialize_search(search) for search in searches]
    content = SEARCH_FORMAT.add_version({"checksum": _compute_checksum(states), "searches": states})
    # Not `save_json`, which would turn an empty population's infinite objective into null.
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


def restore_searches(path: Path, searches: list[GeneticSearch]) -> None:
    """Load the state of `searches` from a file, or from the run directory that contains it."""
    path = path / FILE_NAME if path.is_dir() else path
    with SEARCH_FORMAT.translate_read_errors(path):
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise SEARCH_FORMAT.make_corruption_error(path)
        content = SEARCH_FORMAT.load_json(path)
        states = content["searches"]
        if content["checksum"] != _compute_checksum(states):
            raise SEARCH_FORMAT.make_corruption_error(path)
        if [state["job"] for state in states] != list(map(_compute_fingerprint, searches)):
            raise InputError(
                f"{path} was saved with other training data, samples or blocks. "
                "Pass the same ones, or start a new search"
            )
        for search, state in zip(searches, states, strict=True):
            search.generation = int(state["generation"])
            search.archive, *search.islands = map(_deserialize_population, state["populations"])
            if not _is_valid_search_state(search):
                raise SEARCH_FORMAT.make_corruption_error(path)


def _serialize_search(search: GeneticSearch) -> dict[str, Any]:
    return {
        "generation": search.generation,
        "populations": list(map(_serialize_population, [search.archive, *search.islands])),
        "job": _compute_fingerprint(search),
    }


def _serialize_population(population: DiagramPopulation) -> dict[str, Any]:
    members = [
        dict(zip(_MEMBER_KEYS, fit, strict=True)) | {"chain": serialize_chain(fit.chain)}
        for fit in population.members
    ]
    return {"members": members, "idle": population.stall_count, "record": population.best_objective}


def _deserialize_population(state: dict[str, Any]) -> DiagramPopulation:
    members = [
        FitResult(deserialize_chain(entry["chain"]), *(entry[key] for key in _MEMBER_KEYS[1:]))
        for entry in state["members"]
    ]
    return DiagramPopulation(members, int(state["idle"]), float(state["record"]))


def _is_valid_search_state(search: GeneticSearch) -> bool:
    """Return whether `search` has all its islands, and reads only inputs that exist."""
    return len(search.islands) == ISLAND_COUNT and all(
        0 <= node.channel < search.data.input_count
        for population in (search.archive, *search.islands)
        for fit in population.members
        for node in iterate_nodes(fit.chain)
    )


def _compute_checksum(states: list[dict[str, Any]]) -> str:
    """Without it, a corrupted digit would be accepted as the true error of a diagram."""
    return hashlib.sha256(json.dumps(states).encode()).hexdigest()


def _compute_fingerprint(search: GeneticSearch) -> str:
    """Hash the data and the blocks. Single precision tolerates another machine's rounding."""
    data = search.data
    arrays = (array.astype("float32").tobytes() for array in (data.u, data.target, data.weights))
    blocks = " ".join(sorted(search.space.allowed_kinds)).encode()
    return hashlib.sha256(b"".join([*arrays, blocks])).hexdigest()
