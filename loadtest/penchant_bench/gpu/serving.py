"""`python -m penchant_bench.gpu.serving`: `penchant serve` on a GPU, with live signals and many workers."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from penchant.reports.report import Row, Table
from penchant_bench.command import require, run

CANDIDATES, CONNECTIONS = 500, 32


def main(
    model: Path, events: Path, workers: int = 4, seconds: float = 5, device: Literal["cuda", "cpu"] = "cuda"
) -> None:
    """Serve a model with the log that it learned from in the store. Fails unless the CPU's scores agree."""
    require(device)
    # Imported late, so that a machine without the web packages is first told what else it lacks.
    from penchant import Client
    from penchant.reports.timing import check_agreement, usable_cores
    from penchant_bench.processes import link_models, penchant, run_to_end, serve
    from penchant_bench.speed.log_requests import LogRequests
    from penchant_bench.speed.rates import compare_rates
    from penchant_train.data.loading import Sources, load_dataset

    setups = {"CPU": ("cpu", 1), "one worker": (device, 1), f"{workers} workers": (device, workers)}
    log, cores = load_dataset(Sources(events)), usable_cores()
    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder, ExitStack() as stack:
        store, models = f"sqlite:///{folder}/store.db", link_models(Path(folder, "models"), model)
        run_to_end(penchant("ingest", events, store=store), cores)
        targets, scores, devices = {}, dict[str, list[float]](), {}
        for name, (on, count) in setups.items():
            server = stack.enter_context(
                serve(models, cores, store=store, store_timeout=60, device=on, workers=count)
            )
            pages = LogRequests(log, server)
            targets[name] = pages.asking("/v1/score", pages.users, CANDIDATES)
            scores[name] = []
            for user_id in pages.users[:CONNECTIONS]:
                with Client(server.url, timeout=60, trust_env=False) as client:  # anew, to reach each worker
                    scores[name] += client.send("POST", "v1/score", pages.body(user_id, CANDIDATES)).json()[
                        "scores"
                    ]
                    devices[name] = client.models()[0]["device"]
        check_agreement(scores, 1e-4)
        alone, crowded = (compare_rates(targets, seconds, connections) for connections in (1, CONNECTIONS))
    rows: list[Row] = [
        {"server": name, "device": devices[name], "lone request ms": alone[name]["median ms"]} | crowded[name]
        for name in setups
    ]
    print(
        Table(f"/v1/score of {CANDIDATES} candidates on SQLite, over {CONNECTIONS} connections", rows).text()
    )


if __name__ == "__main__":
    run(main)
