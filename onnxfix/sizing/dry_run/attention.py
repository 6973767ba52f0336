"""The sizes that fused attention operators give and need."""

from onnxfix.sizing.dry_run.visit import Rule, Shape, Unknown, Visit
from onnxfix.sizing.formulas import Formula, add, call, multiply, product, subtract


def _attention(visit: Visit) -> list[Shape]:
    def split(position: int, heads: str) -> list[Formula]:
        if len(shape := visit.shape(position)) == 4:
            return shape
        count = visit.setting(heads)
        return [shape[0], count, shape[1], call("//", shape[2], count)]

    query, key, value = split(0, "q_num_heads"), split(1, "kv_num_heads"), split(2, "kv_num_heads")
    batch, length = visit.equal(query[0], key[0], value[0]), visit.equal(key[2], value[2])
    visit.equal(query[3], key[3])
    for position, new in ((4, key), (5, value)):
        if visit.has(position):
            past = visit.shape(position)
            for axis in (0, 1, 3):
                visit.equal(past[axis], new[axis])
            length = add(visit.equal(past[2], visit.shape(4)[2]), key[2])
            visit.appends(position, 2, position - 3)
    scores = [batch, query[1], query[2], length]
    if visit.has(3):
        *rows, columns = visit.shape(3)
        visit.broadcast(rows, scores[:-1])
        visit.demand("equal", columns, length, soft=True)  # a shorter mask is padded
    result = [*scores[:-1], value[3]]
    if len(visit.shape()) == 3:
        result = [batch, query[2], multiply(query[1], value[3])]
    return [result, *([batch, new[1], length, new[3]] for new in (key, value)), scores]


def _group_query_attention(visit: Visit) -> list[Shape]:
    batch, length, width = visit.shape()
    heads, kv_heads = visit.setting("num_heads"), visit.setting("kv_num_heads")
    head = call("//", width, heads if visit.has(1) else heads + 2 * kv_heads)
    for position in filter(visit.has, (1, 2)):
        needed = (batch, length, multiply(head, kv_heads))
        for pair in zip(visit.shape(position), needed, strict=True):
            visit.equal(*pair)
    held = 0
    for position in filter(visit.has, (3, 4)):
        rows, groups, size, depth = visit.shape(position)
        for pair in ((rows, batch), (groups, kv_heads), (depth, head)):
            visit.equal(*pair)
        held = visit.equal(size, held or size)
        visit.appends(position, 2, position - 2)
    visit.equal(visit.shape(5)[0], batch)
    if (total := visit.tensor(6).items) is None:
        raise Unknown
    # onnxruntime also takes a cache that is longer than what it holds.
    visit.demand("equal", subtract(total.item(), length), held, soft=True)
    # It takes several new tokens after a past only for a batch of 1.
    several = product([subtract(batch, 1), subtract(length, 1), held])
    visit.demand("at least", 0, several, soft=True)
    if visit.setting("do_rotary"):
        visit.demand("at least", visit.shape(7)[0], total.item())
    cache = [batch, kv_heads, call("max", total.item(), held), head]
    return [[batch, length, multiply(head, heads)], cache, cache]


def _multi_head_attention(visit: Visit) -> list[Shape]:
    (batch, length, width), heads = visit.shape(), visit.setting("num_heads")
    (_, total, _), (_, _, value_width) = visit.shape(1), visit.shape(2)
    caches = []
    for position, size in ((6, width), (7, value_width)):
        needed = [batch, heads, 0, call("//", size, heads)]
        if visit.has(position):
            needed[2] = visit.shape(6)[2]
            for pair in zip(visit.shape(position), needed, strict=True):
                visit.equal(*pair)
            visit.appends(position, 2, position - 5)
        caches.append([*needed[:2], add(needed[2], total), needed[3]])
    for position in (position for position in (4, 5) if visit.has(position)):
        if len(mask := visit.shape(position)) > 1:
            visit.demand("equal", mask[-1], caches[0][2], soft=True)
    return [[batch, length, value_width], *caches]


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
