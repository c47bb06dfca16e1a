"""One model under one compiler, as a process of hopper_models.py holds it."""

import copy
import gc
import math
import statistics
import time
from types import SimpleNamespace

import torch
import transformers
from hopper import error, replay_seconds
from model_cases import CACHE, OURS, POSITION, PROMPT
from transformers.pytorch_utils import Conv1D

import rocroller as rr

DEVICE = "cuda"
CHUNK = 128  # tokens with which the cache is filled at a time, since all processes share the memory
QUANTISING_ERROR = 0.2  # of a matrix of int4 weights, at most


class CompiledModel:
    def __init__(self, preset, setup):
        """Everything but the first call. Each process draws the same weights and tokens."""
        torch.set_grad_enabled(False)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.manual_seed(0)
        model = plain = _random_model(preset)
        shape = setup.batch, POSITION + 1 if setup.decodes else PROMPT
        tokens = torch.randint(model.config.vocab_size, shape, device=DEVICE)
        if setup.weights:
            model = rr.nn.convert(copy.deepcopy(plain), weights=setup.weights)
            _take_weights(plain, model)
        self._layers, self._graph = [], None
        self._inputs = {"input_ids": tokens, "logits_to_keep": 1}
        if setup.decodes:
            cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE)
            self._inputs["past_key_values"] = cache
            for chunk in tokens[:, :-1].split(CHUNK, 1):
                plain(**self._inputs | {"input_ids": chunk})
            self._inputs["input_ids"], self._layers = tokens[:, -1:].clone(), cache.layers
        self._lengths = [layer.cumulative_length for layer in self._layers]
        self._starts = [length.clone() for length in self._lengths]
        self._wanted = self._results(plain(**self._inputs).logits)
        if setup.experts:
            model.set_experts_implementation(setup.experts)
        self._compiled = torch.compile(model, backend=_backend(setup.backend))
        del plain
        gc.collect()
        torch.cuda.empty_cache()

    def first_call(self):
        """Its seconds, and its error against eager PyTorch."""
        self._forget_step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        logits = self._call()
        torch.cuda.synchronize()
        return time.perf_counter() - start, self._error(logits)

    def prepare(self, as_graph):
        """Readies the later turns to run in one way or the other, and gives that way's error."""
        for _ in range(2):
            self._forget_step()
            logits = self._call()
        self._graph = SimpleNamespace(replay=self._call)
        if as_graph:
            self._rewind()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                logits = self._call()
            for _ in range(2):
                self._forget_step()
                logits.fill_(math.nan)
                self._graph.replay()
        return self._error(logits)

    def turn(self, seconds):
        """The mean seconds of a step, in a turn of about so many."""
        first = self._timed_step()
        torch.cuda.synchronize()
        timers = [self._timed_step() for _ in range(math.ceil(seconds / first()))]
        torch.cuda.synchronize()
        return statistics.mean(timer() for timer in timers)

    def profile(self):
        """The start, the end and the name of each kernel, copy and fill of a step, in µs."""
        for _ in range(2):  # the first trace pays for the profiler's start
            self._rewind()
            torch.cuda.synchronize()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                self._graph.replay()
                torch.cuda.synchronize()
        return sorted(
            (event.time_range.start, event.time_range.end, event.name)
            for event in trace.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        )

    def _call(self):
        return self._compiled(**self._inputs).logits

    def _timed_step(self):
        self._rewind()
        return replay_seconds(self._graph)

    def _rewind(self):
        """A step adds to each layer's length on the device, and a sliding one's on the host."""
        if self._lengths:
            torch._foreach_copy_(self._lengths, self._starts)
        for layer in self._layers:
            if hasattr(layer, "cumulative_length_int"):
                layer.cumulative_length_int = POSITION

    def _forget_step(self):
        """So that a step which failed to update the cache would show."""
        self._rewind()
        for entry in self._entries():
            entry.zero_()

    def _entries(self):
        return [x[:, :, POSITION] for layer in self._layers for x in (layer.keys, layer.values)]

    def _results(self, logits):
        return [each.double() for each in (logits, *self._entries(), *self._lengths)]

    def _error(self, logits):
        """The largest, of the logits and of what the step added to the cache."""
        found = self._results(logits)
        if any(length != POSITION + 1 for length in self._lengths):
            return math.inf
        errors = [error(*pair) for pair in zip(found, self._wanted, strict=True)]
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def _random_model(preset):
    sizes = {"num_hidden_layers": preset.layers, "max_position_embeddings": 2 * PROMPT}
    config = transformers.AutoConfig.for_model(preset.model_type, **sizes, **preset.sizes)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _take_weights(plain, converted):
    """Gives the plain model the values that the other's quantised weights stand for."""
    for name, layer in plain.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
            identity = torch.eye(len(weight), dtype=weight.dtype, device=DEVICE)
            rounded = converted.get_submodule(name)(identity)  # a new model's biases are 0
            if not error(rounded, weight.double()) < QUANTISING_ERROR:
                raise ValueError(f"the quantised weights of {name} are far from the model's")
            weight.copy_(rounded)


def _backend(name):
    """A clone that is not installed has no entry point."""
    if name == OURS and name not in torch.compiler.list_backends(exclude_tags=()):
        from rocroller.torch.compiler import backend

        return backend
    return name
