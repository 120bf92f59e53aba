"""`python -m penchant_bench.gpu` prints the tables of `penchant bench --device cuda`."""

from typing import Literal

from penchant_bench.command import run


def main(device: Literal["cuda", "cpu"] = "cuda") -> None:
    """Time the GPU engines. With --device cpu it only rehearses, at tiny sizes."""
    from penchant_bench.gpu.tables import TINY, Sizes, measure

    for table in measure(Sizes() if device == "cuda" else TINY, device):
        print(f"{table.text()}\n", flush=True)


if __name__ == "__main__":
    run(main)
