"""ONNX Runtime as a peer."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def peer_session(model, threads=1):
    """`model` is a path or a serialised model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A spinning thread would take a core from whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
