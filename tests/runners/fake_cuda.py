"""A GPU that is not there. Tensors on `cuda` are torch's fake ones, which have no values, and all others are real.

Fake tensors refuse most mixtures of devices by themselves. `FakeGpu` notes the faults that they let pass.
Installing it patches torch for good, so it needs a process of its own.
"""

import gc
import traceback
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

aten = torch.ops.aten
GIB = 2**30
_TARGET = GPUTarget("cuda", 90, 32)

_COPIES = {aten._to_copy, aten.copy_}
_READS = {aten._local_scalar_dense, aten.is_nonzero, aten.item, aten.equal}
_SIZED_BY_VALUES = {aten.nonzero, aten.bincount, aten.masked_select, aten._unique2}
# On a GPU these raise if their floats differ in dtype, or their indices are not int64.
_OF_ONE_DTYPE = {aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.index_put_, aten.index_add_}
_OF_INT64 = {aten.index_copy_, aten.index_fill_, aten.gather, aten.scatter_}

# The dtypes of the kernels' pointers, by name. Any other is in the model's dtype.
_INT32 = "positions slots tiles table_starts blocks merges members chosen choices orders starts sequences reads writes"
_FLOAT32 = "logits rotations squares sinks partials log_sums choice_bias expert_scales weights low stream_scale"
_RECURRENT = "ba histories states channel_bias log_rates step_bias"
_SAMPLING = "top floor inverse_temp min_p noise_keys speeds goal sums totals"
_FLOATS = {torch.float32, torch.float16, torch.bfloat16}
_POINTERS = {
    **dict.fromkeys(_INT32.split(), frozenset({torch.int32})),
    **dict.fromkeys(f"{_FLOAT32} {_RECURRENT} {_SAMPLING}".split(), frozenset({torch.float32})),
    **dict.fromkeys(("places", "tokens", "winners"), frozenset({torch.int64})),
    **dict.fromkeys(("scales", "offsets", "gain", "gates", "post_weight", "query_weight", "key_weight"), _FLOATS),
    "keys": {torch.int32, torch.int64},
}
_MAY_ALSO_BE = {
    "weight": {torch.float32, torch.int32, torch.int8, torch.uint8},  # a norm's, a router's, or codes
    "out": {torch.float32, torch.float8_e4m3fn},
    **dict.fromkeys(("normed", "key_cache", "value_cache", "cache"), frozenset({torch.float8_e4m3fn})),
    "product": {torch.float32},
    "source": {torch.float32},  # in the trial of Triton's compiler
}
_STRIDED = {
    "_store": "source",
    "_attend": "queries",
    "_convolve": "histories",
    "_delta_rule": "states",
    "_gate": "gates",
}


def _nothing(*_, **__):
    return None


def _block(*_, **__):
    return nullcontext()


class _Stream:
    __init__ = wait_stream = _nothing

    def record_event(self):
        return SimpleNamespace(synchronize=_nothing)


class _Graph:
    gpu: "FakeGpu"

    def __init__(self):
        self.launches = []
        self.made, self.read = set(), {}  # storages: its own, and the others' with where they were first read

    def replay(self):
        self.gpu.check_health()
        self.gpu.replayed.append(self)
        self.gpu.faults += [f"a graph reads freed memory at {at}" for held, at in self.read.items() if held.expired()]


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._fake.may_turn_const = lambda _: False  # a tensor of one element would be computed for real
        self._translated = set()
        self.reset()

    def reset(self, dtype=torch.bfloat16):
        self.dtype = dtype  # the model's
        self.serving = False  # from then on, nothing may wait for the device or be compiled
        self.faults, self.launches, self.replayed = [], [], []
        self.largest_tensor = 80 * GIB  # bytes: a larger one runs out of memory
        self.broken = False
        self._compiled, self._graph = set(), None
        self._eager_streams = []  # that work was queued on outside a capture

    def install(self):
        default_stream = _Stream()
        for name, stand_in in {
            **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "graph_pool_handle"), _nothing),
            **dict.fromkeys(("device", "device_of"), _block),
            "Stream": _Stream,
            "stream": lambda stream: nullcontext(self._eager_streams.append(stream)),
            "current_stream": lambda *_: default_stream,
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_capability": lambda *_, **__: (9, 0),
            "mem_get_info": lambda *_: (63 * GIB, 79 * GIB),
            "synchronize": lambda *_: self._wait("synchronize"),
            "is_current_stream_capturing": lambda: self._graph is not None,
            "CUDAGraph": type("CUDAGraph", (_Graph,), {"gpu": self}),
            "graph": self._capture,
        }.items():
            setattr(torch.cuda, name, stand_in)
        torch._subclasses.fake_tensor.init_gpu_context = _nothing
        torch._C._ensureCUDADeviceGuardSet()
        torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would go to the device behind this mode's back
        torch.Tensor.pin_memory = _pinned
        FakeTensor.data_ptr = lambda tensor: (1 << 20) + tensor.storage_offset() * tensor.element_size()

        triton.runtime.driver._active = SimpleNamespace(
            get_current_target=lambda: _TARGET,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
        triton.knobs.runtime.jit_cache_hook = self._compile
        run = triton.JITFunction.run

        def launch(function, *arguments, **options):
            self._launch(function, dict(zip(function.arg_names, arguments, strict=False)), options["grid"])
            run(function, *arguments, **options | {"warmup": True})

        triton.JITFunction.run = launch

    def check_health(self):
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, operation = options or {}, function.overloadpacket
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        target = options.get("device") or next((each.device for each in tensors[:1]), None)
        to_gpu, on_gpu = target is not None and target.type == "cuda", [each for each in tensors if _is_fake(each)]
        if not (to_gpu or on_gpu):
            return function(*arguments, **options)
        if function.namespace == "prim":
            return NotImplemented
        self.check_health()
        if operation in _READS:
            self._wait(operation)
            return True if tensors[0].dtype == torch.bool else 0
        if operation is aten.to or operation is aten.item:
            with self:  # in inference mode, it comes here whole
                return function.decompose(*arguments, **options)
        if operation in _COPIES and not (to_gpu and len(on_gpu) == len(tensors)):
            waits = not (options.get("non_blocking") or any(each is True for each in arguments[2:]))
            if waits or (to_gpu and not getattr(tensors[-1], "pinned", False)) or self._graph:
                self._wait("a copy to the device" if to_gpu else "a copy to the host")
            if not to_gpu:
                return _downloaded(operation, tensors[0], options)
        elif on_gpu:
            self._check_operands(operation, tensors)
        with self._fake:
            if not on_gpu:  # given only real tensors, the fake mode would compute for real
                arguments = tree_map_only(torch.Tensor, _like, arguments)
            result = function(*arguments, **options)
        made = [each for each in tree_leaves(result) if _is_fake(each)]
        if not function.is_view and not function._schema.is_mutable:
            if any(each.nbytes > self.largest_tensor for each in made):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if self._graph:
                self._graph.made.update(map(_storage, made))
        self._note_reads(on_gpu)
        return result

    def _check_operands(self, operation, tensors):
        if any(each.ndim and not _is_fake(each) for each in tensors):
            self._fault(f"{operation} is given a tensor of the host's")
        masked = operation in (aten.index, aten.index_put_) and tensors[1].dtype == torch.bool
        if masked or operation in _SIZED_BY_VALUES:
            self._wait(operation)
        if operation in _OF_ONE_DTYPE and len({each.dtype for each in tensors if each.is_floating_point()}) > 1:
            self._fault(f"{operation} mixes dtypes")
        if operation in _OF_INT64 and (tensors[1].dtype, tensors[-1].dtype) not in {
            (torch.int64, torch.int64 if len(tensors) == 2 else tensors[0].dtype)
        }:
            self._fault(f"{operation} is given {[each.dtype for each in tensors]}")

    def _launch(self, function, arguments, grid):
        self.check_health()
        name, tensors = function.__name__, {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        (self._graph.launches if self._graph else self.launches).append(name)
        if not all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False)):
            self._fault(f"{name} has the grid {grid}")
        for pointer, tensor in tensors.items():
            dtypes = _POINTERS.get(pointer) or {self.dtype, *_MAY_ALSO_BE.get(pointer, ())}
            laid_out = tensor.is_contiguous() or _STRIDED.get(name) == pointer
            if not (_is_fake(tensor) and tensor.dtype in dtypes and laid_out):
                self._fault(f"{name}'s {pointer} is {tensor.dtype} on {tensor.device}, with strides {tensor.stride()}")
        self._note_reads(tensors.values())

    def _compile(self, *, key, fn, compile, **_):
        """Triton calls this in place of its compiler, with all that a compiled kernel would depend on."""
        if (fn.name, key) not in self._compiled and (self.serving or self._graph):
            self._fault(f"{fn.name} is compiled late")
        self._compiled.add((fn.name, key))
        if (fn.name, key) not in self._translated:
            _translate(ASTSource(fn.jit_function, compile["signature"], compile["constants"], *compile["configs"]))
            self._translated.add((fn.name, key))
        return True

    @contextmanager
    def _capture(self, graph, stream=None, **_):
        if gc.isenabled():
            self._fault("the collector may destroy another graph during a capture")
        if stream in self._eager_streams:
            self._fault("a graph's cuBLAS workspace may lie outside its pool")
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None

    def _note_reads(self, tensors):
        for storage in map(_storage, tensors) if self._graph else ():
            if storage not in self._graph.made and storage not in self._graph.read:
                self._graph.read[storage] = _place()

    def _wait(self, what):
        if self.serving or self._graph:
            self._fault(f"{what} waits for the device")

    def _fault(self, message):
        self.faults.append(f"{message} at {_place()}")


def _translate(source):
    """The compiler's first pass, which refuses types and branches that the interpreter lets pass."""
    backend, context = make_backend(_TARGET), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source.make_ir(_TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)


def _is_fake(tensor):
    return isinstance(tensor, FakeTensor)


def _like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _storage(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def _pinned(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def _downloaded(operation, first, options):
    """Every value that reaches the host is 5, which is a token of any vocabulary."""
    if operation is aten.copy_:
        return first.fill_(5)
    return torch.full(first.shape, 5, dtype=options.get("dtype") or first.dtype)


def _place():
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    file, line = next((each for each in frames if "tokenport_server" in each[0]), frames[0])
    return f"{file.rpartition('tokenport_server/')[2]}:{line}"
