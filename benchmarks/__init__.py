"""Stolon's benchmarks. Run them from the root of the checkout."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
