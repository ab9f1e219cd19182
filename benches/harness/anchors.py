"""The anchors that runner draws for a draft. `Key` follows src/random.rs."""

from dataclasses import dataclass

from benches.harness.case import Case

ALL_BITS = 2**64 - 1


@dataclass(frozen=True)
class Key:
    state: int = 0

    def at(self, index: int) -> "Key":
        x = (self.state + (index + 1) * 0x9E37_79B9_7F4A_7C15) & ALL_BITS
        x = ((x ^ (x >> 30)) * 0xBF58_476D_1CE4_E5B9) & ALL_BITS
        x = ((x ^ (x >> 27)) * 0x94D0_49BB_1331_11EB) & ALL_BITS
        return Key(x ^ (x >> 31))

    def purpose(self, name: str) -> "Key":
        key = self
        for byte in name.encode():
            key = key.at(byte)
        return key.at(ALL_BITS)

    def below(self, count: int) -> int:
        return self.state * count >> 64

    def permute(self, index: int, count: int) -> int:
        half = max(3, ((count - 1).bit_length() + 1) // 2)
        mask = (1 << half) - 1
        while True:
            left, right = index >> half, index & mask
            for turn in range(6):
                left, right = right, left ^ (self.at(turn).at(right).state & mask)
            index = left << half | right
            if index < count:
                return index


def draw_anchors(case: Case, step: int) -> list[list[int]]:
    """The sorted anchor positions of each row in a step's batch. Steps are counted from 0."""
    root = Key().at(case.recipe.get("seed", 0)).purpose("train")
    key, wanted = root.purpose("step").at(step).purpose("anchors"), case.model["anchors"]

    def draw(key: Key) -> list[int]:
        if case.model["kind"] in ("dflash", "dspark"):
            positions = range(case.prompt, case.length - 1)
            return [
                positions[key.permute(i, len(positions))]
                for i in range(min(wanted, len(positions)))
            ]
        positions = range(case.prompt - 1, case.length - 1)
        return [positions[key.at(i).below(len(positions))] for i in range(wanted)]

    return [sorted(draw(key.at(row))) for row in range(case.batch)]
