"""The statement templates of random programs, as f-strings. One that torch rejects is resampled.

| Placeholder | Value |
|---|---|
| `a`, `s` | The main operand and its shape |
| `d`, `n`, `i` | One of its axes, the length of that axis, and an index along it |
| `axes`, `order`, `slices` | A subset of its axes, a permutation of them, and a basic subscript |
| `b` | A tensor that broadcasts with `a` |
| `c`, `k`, `flag` | A number, a count from 1 to 4, and a bool |
| `v` | The name of the result |
| `tensor(*shape)` | A tensor of that shape |
| `index(size, *shape)` | A tensor of indices below `size` |
| `to_int(x)` | The tensor `x` as small integers |
| `size()`, `shape()`, `choose(*options)` | A random axis length, shape or option |
| `resize(size)` | `s` with the length of axis `d` replaced |
"""
# ruff: noqa: E501


def _expand_template(template, names):
    return [template.replace("NAME", name) for name in names.split()]


def _split_lines(text):
    return [line.strip() for line in text.strip().splitlines()]


SMOOTH = [
    *_expand_template(
        "torch.NAME({a})", "neg exp expm1 exp2 tanh sigmoid sin cos atan sinh cosh asinh"
    ),
    *_expand_template("torch.NAME({a})", "erf erfc square clone conj_physical deg2rad"),
    *_expand_template(
        "torch.NAME({a}.square() + 1)", "sqrt rsqrt log log1p log2 log10 reciprocal acosh"
    ),
    *_expand_template("torch.NAME({a}.sin() / 2)", "asin acos atanh tan"),
    *_expand_template("F.NAME({a})", "softplus gelu silu mish logsigmoid tanhshrink softsign elu"),
    *_expand_template("{a} NAME {b}", "+ - *"),
    *_expand_template("{a}.NAME({d}, keepdim={flag})", "sum mean prod logsumexp"),
    *_expand_template("{a}.NAME({d})", "cumsum softmax log_softmax flip unsqueeze squeeze"),
    *_split_lines("""
        {c} - {a} * {c}
        {a} / (1 + {b} ** 2)
        {a} ** {k}
        (1 + {a} ** 2) ** {choose(c, tensor(*s) + '.sin()')}
        2 ** {a}.sin()
        torch.add({a}, {b}, alpha={c}) - torch.rsub({a}, {b}, alpha=2)
        torch.addcmul({a}, {a}, {b}, value={c})
        torch.lerp({a}, {b}, {c})
        torch.hypot({a}, 2 + {b}.sin()) + torch.atan2({a}, 2 + {b}.cos())
        {a}.{choose('sum', 'mean')}({axes})
        {a}.var({d}, correction=0, keepdim={flag})
        F.layer_norm({a}, {s[-1:]}, eps=0.1)
        {a} @ {tensor(*s[-1:], *choose((), (size(),), (size(),)))}
        {tensor(*choose((), (size(),)), s[0] if len(s) < 2 else s[-2])} @ {a}
        {a}.mT @ {tensor(*s)}
        {a} @ {tensor(size(), s[-1])}.T
        F.linear({a}, {tensor(k + 7, s[-1])}, {tensor(k + 7)})
        torch.addmm({tensor(s[0], 1)}, {a}, {tensor(s[1], size())}, beta={choose(0, 1, c)}, alpha={k})
        torch.addmv({tensor(s[0])}, {a}, {tensor(s[1])})
        torch.baddbmm({tensor(k)}, {a}, {tensor(s[0], s[2], k)})
        torch.vdot({a}.flatten(), {tensor(*s)}.flatten())
        torch.einsum('...i,ji,j->...j', {a}, {tensor(k, s[-1])}, {tensor(k)})
        torch.outer({a}.flatten()[:9], {tensor(size())})
        torch.linalg.solve({tensor(k, k)}.sin() + 5 * torch.eye({k}).flip(0), {a}[:{k}])
        torch.linalg.inv({tensor(k, 3, 3)}.sin() + 4 * torch.eye(3)) * {a}.sum()
        torch.linalg.det({a}[..., :{k}, :{k}])
        torch.linalg.cross({a}[..., :3], {tensor(3)})
        {a}.trace()
        {a}.t()
        {a}.transpose({d}, 0)
        {a}.permute({order})
        {a}.select({d}, {i})
        {a}[{slices}]
        {a}.narrow({d}, {i}, {choose(0, 1, 2)})
        {a}[None].expand({size()}, *{s})
        {a}.diagonal({k - 2}, {d}, {choose(0, 1, -1)})
        {a}.unbind({d})[{i}]
        {a}.split({choose(k, [1, n - 1])}, {d})[{choose(0, -1)}]
        {a}.unfold({d}, {choose(1, 2, 3)}, {choose(1, 2, 3)})
        {a}.reshape({choose(-1, s[::-1], (-1, n), (n, 1, -1))})
        {a}.roll({i}, {d})
        {a}.repeat({[choose(1, 2) for _ in range(len(s) + flag)]})
        {a}.repeat_interleave({k}, {d})
        {a}.{choose('tril', 'triu')}({k - 2})
        {a}.diff(dim={d})
        torch.diag_embed({a}[..., :9], {k - 2})
        torch.cat([{a}, {tensor(*resize(size()))}, {a}], {d})
        torch.stack([{a}, {tensor(*s)}], {d})
        F.pad({a}, {[choose(0, 1, 3, -1) for _ in range(2 * min(len(s), 2))]}, value={c})
        {a} + torch.{choose('zeros_like', 'ones_like')}({b}) + {a}.new_full({s}, {c})
        {a}.new_ones({s}) + torch.full_like({a}, {c}) + {a}.new_zeros(()) + torch.ones({s})
        {a} * torch.arange({c}, {c} + {s[-1]} / 2 - 0.1, 0.5)
        {a}.sum() * ({c} * torch.eye({size()}, 70))
        {v} = {a}.clone(); {v}[{slices}] = {choose(c, tensor())}
        {v} = {a}.clone(); {v}[{slices}] += {a}[{slices}].sin()
        {v} = {a}.clone(); {v}.select({d}, {i}).mul_({c}).add_({tensor()})
        {v} = {a}.clone(); {v}.transpose(0, {d})[::2].{choose('zero_()', 'fill_(2)', 'neg_()')}
        {v} = {a}.clone(); {v}.diagonal({k - 2}).copy_({tensor()})
        {v} = torch.empty_like({a}); {v}[...] = {tensor(*s[-1:])}; {v} -= {a}
        {v} = {a}.new_empty({s}).zero_(); {v}.view(-1)[1::2] = {a}.flatten()[1::2]
        {v} = {a} * 2; alias = {v}[..., :{k}]; {v} += 1; {v} = alias * 3
    """),
]

INDEXING = _split_lines("""
    {a}[{index(s[0], *shape(), negative=True)}]
    {a}[..., {index(s[-1], *shape(), negative=True)}]
    {a}[{index(s[0], k, 1, negative=True)}, ..., {index(s[-1], size(), negative=True)}]
    {a}[{index(s[0])}, {choose('None', '::2', '-1')}]
    {a}.index_select({d}, {index(s[d], size())})
    {a}.gather({d}, {index(s[d], *resize(size()))})
    {a}.index_add({d}, {index(s[d], 2 * k)}, {tensor(*resize(2 * k))}, alpha={choose(1, c)})
    {a}.index_put(({index(s[0], 2 * k, negative=True)},), {tensor(*s[1:])}, accumulate=True)
    {a}.index_fill({d}, {index(s[d], k)}, {c})
    {a}.index_copy({d}, {index(s[d], 1)}, {tensor(*resize(1))})
    {a}.scatter_add({d}, {index(s[d], *resize(k))}, {tensor(*resize(k))})
    {a}.scatter({d}, {index(s[d], *resize(1))}, {choose(c, tensor(*resize(1)))})
    {v} = {a}.clone(); {v}[..., {index(s[-1], k, negative=True)}] = {c}
    {v} = {a}.clone(); {v}[{index(s[0], negative=True)}] += {tensor()}
    {v} = {a}.clone(); {v}[{choose('1:', '0', '...', 'None')}, {index(n)}] = {choose(c, tensor())}
""")

NONSMOOTH = [
    *_expand_template(
        "torch.NAME({a})", "abs sign sgn relu floor ceil trunc round frac sqrt log rsqrt"
    ),
    *_expand_template("torch.NAME({a})", "reciprocal isnan isinf isfinite logical_not detach"),
    *_expand_template(
        "F.NAME({a})", "selu celu leaky_relu hardtanh relu6 hardsigmoid hardswish softshrink"
    ),
    *_expand_template("{a} NAME {choose(b, c)}", "/ // % ** < <= > >= == !="),
    *_expand_template(
        "torch.NAME({a}, {b})", "maximum minimum fmod copysign atan2 logaddexp heaviside"
    ),
    *_expand_template("torch.NAME({a}, {b} > 0)", "logical_and logical_or logical_xor"),
    *_expand_template("{a}.NAME({d}, keepdim={flag})", "amax amin argmax argmin any all std"),
    *_expand_template("{to_int(a)} NAME {choose(to_int(b), k, -k)}", "+ * - // % & | ^ / <"),
    *_expand_template("({a} > 0) NAME ({b} < {c})", "& | ^ + * == <"),
    *_split_lines("""
        {a}.nan_to_num(1, 2, 3)
        {a}.cumprod({d})
        {a}.{choose('max', 'min', 'argmax', 'any', 'all')}()
        {a}.{choose('max', 'min')}({d})[{choose(0, 1)}]
        {a}.clamp({choose(c, None)}, {c}) + {a}.clamp({b}, {tensor()})
        {a}.clamp_min({c}) + {a}.clamp_max({b})
        torch.div({a}, {b}, rounding_mode='trunc')
        torch.where({a} > {c}, {choose(b, c)}, {choose(a, c)})
        {a}.masked_fill({tensor(*s[-1:])} > 0, {c})
        {v} = {a}.clone(); {v}[{tensor(s[0])} > 0] = {c}
        torch.linalg.vector_norm({a}, {choose(0, 1, 2, 3, 0.5, -1, 'math.inf', '-math.inf')}, {axes})
        F.normalize({a}, dim={d})
        torch.searchsorted(torch.arange({size()}) / 2 - 2, {a}.contiguous(), right={flag})
        torch.searchsorted({tensor(*s[:-1], size())}.isnan().add(0.5).cumsum(-1).double(), {a}.contiguous())
        torch.bucketize({a}.contiguous(), torch.tensor([-1.0, 0.0, 0.0, 2.0]), right={flag})
        ({to_int(a)} << {k}) + ({to_int(a)} >> {choose(k, to_int(b) + '.abs()')})
        ~{to_int(a)} + {to_int(a)}.abs() ** {k} - {to_int(a)}.sign()
        {to_int(a)}.fmod({to_int(b)}) + {to_int(a)}.div({-k}, rounding_mode='trunc')
        {to_int(a)}.{choose('sum', 'amax', 'amin', 'cumsum', 'prod', 'argmax')}({d})
        {to_int(a)}.int().clamp({-k}, {choose(k, c)})
        ({to_int(a)}.int() * 99999) ** {choose(k, to_int(b) + '.int()')} % 1009
        {to_int(a)} @ {to_int(tensor(s[-1], size()))}
        ({a} > 0).{choose('sum', 'cumsum', 'amax', 'flip')}({d})
        torch.cat([{a} > 0, {choose(to_int(a), a)}], {d})
    """),
]
