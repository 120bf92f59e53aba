"""The benchmark suites. Each is a module whose `run(fixtures)` returns a section of the report."""

SUITES = {
    "engines": "Model.score on two workloads, beside the ONNX Runtime peers",
    "shapes": "the same at other widths, history lengths and candidate counts",
    "corners": "what being serial costs: DIEN, its scan, DIN, a plain GRU and R-TCN",
    "scan": "the default DIEN with the scan, against the AUGRU",
    "signals": "what live signals add to a request, with a million items",
    "http": "/v1/score beside plain FastAPI with Redis and ONNX Runtime",
    "kinds": "every kind of model, through Model.score and over HTTP",
    "interfaces": "/v2, explain, ranking, events, SQLite, Client and penchant score",
    "catalogue": "/v1/rank over a million items, beside bare NumPy; filters, similar items and penchant rank",
    "latency": "the tail at half of capacity, with Poisson arrivals",
    "overload": "three times capacity for 30 seconds",
    "cores": "two cores against one, and the memory that workers share",
    "startup": "--help, time to readiness, resident memory and idle CPU",
    "ingest": "penchant ingest beside redis-cli --pipe, and bytes per user",
    "impressions": "penchant ingest, dump and results on a million items shown, and their bytes",
    "training": "penchant train, export and evaluate",
}
USUAL = ("corners", "scan", "engines", "shapes", "http")
WITH_REDIS = (
    "http",
    "kinds",
    "interfaces",
    "catalogue",
    "latency",
    "overload",
    "cores",
    "startup",
    "ingest",
    "impressions",
)
