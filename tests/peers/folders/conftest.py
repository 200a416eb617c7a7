import os

os.environ["HF_HUB_OFFLINE"] = "1"  # every model here is built on the spot
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
