"""The device that a benchmark was asked to run on."""

import argparse

import torch


def usable_device(parser: argparse.ArgumentParser, name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu times the PyTorch path")
    return device


def describe_machine(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}"
