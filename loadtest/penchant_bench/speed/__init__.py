"""How fast Penchant is. A suite lists contenders, and one of three runners times them."""

from typing import NamedTuple


class Suite(NamedTuple):
    module: str  # of `suites`, in which a function has the suite's name
    needs_redis: bool
    meaning: str


SUITES = {
    "page": Suite("real_page", True, "the page that sites really serve, beside LightGBM's predict alone"),
    "engines": Suite("kernels", False, "Model.score on two workloads, beside the ONNX Runtime peers"),
    "shapes": Suite("kernels", False, "the same at other widths, history lengths and candidate counts"),
    "corners": Suite("serial_cost", False, "what being serial costs: DIEN, its scan, DIN, a GRU and R-TCN"),
    "scan": Suite("serial_cost", False, "the default DIEN with the scan, against the AUGRU"),
    "signals": Suite("serving", True, "what live signals add to a request, with a million items"),
    "http": Suite("serving", True, "/v1/score beside plain FastAPI with Redis and ONNX Runtime"),
    "kinds": Suite("serving", True, "every kind of model, through Model.score and over HTTP"),
    "interfaces": Suite("ways_in", True, "/v2, explain, ranking, SQLite, Client and penchant score"),
    "fields": Suite("request_fields", True, "what goals, features, explain and each rule add to a request"),
    "text": Suite("request_fields", True, "what --text adds. It needs the text extra, and downloads a model"),
    "writes": Suite("writing", True, "/v1/events: acknowledged and counted, with one owner and with two"),
    "catalogue": Suite("ranking", True, "a million items: /v1/rank, filters, similar items, penchant rank"),
    "latency": Suite("pressure", True, "the tail at half of capacity, with Poisson arrivals"),
    "overload": Suite("pressure", True, "three times capacity for 30 seconds"),
    "cores": Suite("pressure", True, "two cores against one, and the memory that workers share"),
    "startup": Suite("commands", True, "--help, time to readiness, resident memory and idle CPU"),
    "ingest": Suite("commands", True, "penchant ingest beside redis-cli --pipe, and bytes per user"),
    "impressions": Suite("commands", True, "ingest, dump, results and recount, up to a million items shown"),
    "training": Suite("commands", False, "penchant train, export and evaluate"),
}
USUAL = ("page", "corners", "scan", "engines", "shapes", "http")
ADDED_BY_FLAGS = {"models": "serial_cost", "gpu": "kernels"}  # and their modules
