"""What a team would run without Penchant: ONNX Runtime behind plain FastAPI, LightGBM or DeepCTR-Torch."""
