"""The fuzzer: `python -m ut.fuzz --help`. Only its workers import torch."""
