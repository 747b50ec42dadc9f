"""CUDA graphs."""

import torch


def captured(step):
    """A graph of `step`, and its results. As torch's manual has it, the warm-up runs on another stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results
