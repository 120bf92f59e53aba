"""The FastAPI application. A request passes `middleware`, then its route's class in `routes`, then the
route's function in `v1`, `v2`, `health` or `console`, which calls `penchant.serving`."""
