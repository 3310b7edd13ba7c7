"""`compile` runs the whole pipeline in one call."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from relayx import dialects, frontends
from relayx.backends import registry
from relayx.backends.contract import Backend
from relayx.backends.registry import Backends
from relayx.dialects import devices
from relayx.dialects.attributes import of_function
from relayx.driver import diagnosis, linking, metadata, model_cache, profiling
from relayx.driver import placement as placing
from relayx.driver import state as stating
from relayx.driver.garbage import fewer_full_collections
from relayx.errors import BuildError, Error, summary
from relayx.graph import attr_keys
from relayx.passes import partitioning, pipeline, stock_regions
from relayx.passes.dispatching import Generated, generate_code
from relayx.passes.inspection import region_names, regions
from relayx.passes.options import Options
from relayx.runtime import pool
from relayx.runtime.contents import Manifest, State
from relayx.runtime.model import Model, Origin
from relayx.target import targets

#: Is told of each step of a compilation as it starts.
ON_STEP: ContextVar[Callable[[str], None]] = ContextVar("on_step", default=lambda _: None)


def compile(
    source: Any,
    inputs: Any = None,
    *,
    target: Any = None,
    backends: Backends | None = None,
    precision: str = "float32",
    placement: Any = None,
    state: Mapping[str, str] | str | None = None,
    threads: int | None = None,
    cache: bool = True,
) -> Model:
    """Load, simplify, partition, extract, dispatch and build a model.

    Args:
        source: What `load` takes, including an `IRModule` at any stage.
        inputs: As for `load`.
        target: By default, this CPU with all its features.
        backends: `Backend` objects or names, in order of preference. By default "cpu", after "cuda" for a GPU.
        precision: "bfloat16" lets matmuls and convolutions round their operands to that.
        placement: "measure", or a `Measure`, gives each part to the back end that runs it fastest.
        state: Maps each output that `Model.session` keeps to the input that it feeds. "auto" goes by their names,
            and also keeps the state that a PyTorch or TFLite model has inside itself.
        threads: The most threads that one call uses. By default, as many as the process is allowed.
        cache: Whether to look in the cache on disk, and to leave the model there.
    """
    options = Options.of(target, backends, precision)
    threads = pool.checked_threads(threads)
    mod, options, states = loaded_with_state(source, inputs, options, state, "compile")
    entry = model_cache.entry_for(mod, options) if cache and placement is None else None
    model = _cached(entry, mod, options, threads) if entry else build(mod, options, placement, threads)
    if states:
        is_own = model._manifest.program is not None and grows_in_place(options)
        manifest = replace(model._manifest, state=states, grows_in_place=is_own)
        model = Model(replace(model._contents, manifest=manifest), model._origin, threads)
    if backends is None and (advice := _advice(options.target, precision, model._manifest)):
        warnings.warn(advice, stacklevel=2)
    return model


def grows_in_place(options: Options) -> bool:
    """Returns whether a native program may compute a cache over its old value."""
    return all(map(registry.is_built_in, options.backends))


def loaded_with_state(
    source: Any, inputs: Any, options: Options, state: Any, caller: str
) -> tuple[Any, Options, list[State]]:
    """Returns what `loaded` does, and the state that a user's `state` names."""
    with fewer_full_collections():
        mod, options = loaded(source, inputs, options, caller, keeps_state=stating.is_auto(state))
        if state is None:
            return mod, options, []
        has_gpu = any(targets.is_gpu(targets.for_backend(item.target, options.target)) for item in options.backends)
        mod, states = stating.declared(mod, state, may_grow=not (has_gpu or regions(mod)))
    return mod, options, states


def loaded(
    source: Any, inputs: Any, options: Options, caller: str, *, keeps_state: bool = False
) -> tuple[Any, Options]:
    """Returns a user's source as a module, and the options with the back ends that its regions may name."""
    pipeline.check_backends(options.backends)
    frontends.params.warn_of_weights(source, inputs, caller)
    ON_STEP.get()("loading")
    mod = frontends.read(source, inputs, options.backends, keeps_state=keeps_state)
    if "main" not in mod:
        raise Error("the module has no function named 'main'; name its entry so, or use relayx.isolate")
    registry.remember(options.backends)
    needed = of_function(mod).get(attr_keys.NEEDED_BACKEND)
    backends = dict.fromkeys([*options.backends, *([registry.find(needed)] if needed else [])])
    return mod, options.with_backends(backends).with_remembered()


def _cached(entry: Path, mod: Any, options: Options, threads: int | None) -> Model:
    """Returns the model in a cache's entry, or builds it and puts it there."""

    @functools.cache
    def origin() -> Origin:
        with tvm.transform.PassContext(), generating(kept, options, None) as job:
            return job.origin

    kept = mod.clone()
    with suppress(Error):
        model = Model(model_cache.read(entry), origin, threads)
        model._loaded()
        return model
    model = build(mod, options, None, threads)
    model_cache.write(entry, model._contents)
    return model


def build(mod: Any, options: Options, placement: Any = None, threads: int | None = None) -> Model:
    """Run the pipeline on a loaded module. The builds that relayx makes for itself start here."""
    with generating(mod, options, placement) as job:
        contents, origin = linking.link(job.generated, job.kernels, job.specs, job.used), job.origin
    return Model(contents, lambda: origin, threads)


@dataclass(frozen=True)
class Job:
    """A model whose code is generated, and is yet to be compiled."""

    origin: Origin
    generated: Generated
    kernels: metadata.Kernels
    specs: metadata.Specs
    #: The back ends that have regions.
    used: list[Backend]


@contextmanager
def generating(mod: Any, options: Options, placement: Any) -> Iterator[Job]:
    """Runs the pipeline as far as code generation, and explains its failures and those of the block."""

    def rebuild(other: Any, backends: Sequence[Backend]) -> Model:
        return build(other, options.with_backends(backends))

    with fewer_full_collections():
        mod, specs = _with_specs(mod, options)
        ON_STEP.get()("partitioning")
        try:
            if devices.Plan.of(mod).targets:
                pass  # It is dispatched, and its copies must stay as they are.
            elif placement is None:
                mod = tvm.transform.Sequential([pipeline.simplify(), pipeline.partition(options.backends)])(mod)
            else:
                mod = placing.partition(
                    tvm.transform.Sequential([pipeline.simplify()])(mod), options, placement, rebuild
                )
            mod = stock_regions.resolved(tvm.transform.Sequential([pipeline.extract()])(mod), options)
            revisions = [mod]
            try:
                generated = _generated(mod, options, revisions.append)
            finally:
                mod = revisions[-1]
            kernels = metadata.kernels(generated.module)
            names = [
                *(of_function(mod[name]).get(attr_keys.BACKEND) for name in region_names(mod)),
                *(attrs[attr_keys.BACKEND] for attrs in kernels.values()),
            ]
            used = [options.owner(name) for name in dict.fromkeys(names) if name]
            profile = partial(profiling.profile, mod, used, rebuild)
            ON_STEP.get()("compiling kernels")
            yield Job(Origin(mod, options.with_backends(used), rebuild, profile), generated, kernels, specs, used)
        except BuildError as failure:
            raise diagnosis.explained(failure, mod, options) from failure.__cause__
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"relayx failed on this model with {type(error).__name__}: {summary(error)}; "
                "that is a bug in relayx, so please report it with this traceback"
            ) from error


def _with_specs(mod: Any, options: Options) -> tuple[Any, metadata.Specs]:
    """Returns the typed module, with the extents that its back ends can use, and its inputs and outputs."""
    mod = stock_regions.outlined(dialects.of(mod).typed(mod))
    mod, graphs = partitioning.read_for(mod, () if devices.Plan.of(mod).targets else options.backends)
    return mod, metadata.specs(mod, graphs["main"])


def _generated(mod: Any, options: Options, on_decline: Callable[[Any], None]) -> Generated:
    """Generates the regions' code. If an instrument is watching, such as `Verify`, it sees that as `Dispatch`."""
    ON_STEP.get()("generating kernels")
    if not tvm.transform.PassContext.current().instruments:
        return generate_code(mod, options, on_decline)
    results = []

    def dispatch(given: Any) -> Any:
        results.append(generate_code(given, options, on_decline))
        return results[0].dispatched()

    pipeline.module_pass("Dispatch", dispatch)(mod)
    return results[0]


def _advice(target: Any, precision: str, manifest: Manifest) -> str | None:
    """Returns a warning if the default back ends have not given what the options ask for."""
    if targets.is_gpu(target) and manifest.gpu is None:
        is_static = all(isinstance(size, int) for spec in manifest.inputs for size in spec.shape or ())
        remedy = "" if is_static else "its shapes are dynamic, so give them in `inputs`; "
        return f"no part of the model runs on the GPU; {remedy}relayx.explain gives the reason for each op"
    is_rounded = precision == "bfloat16" and not targets.is_gpu(target)
    if is_rounded and targets.has_slow_bfloat16(target) and not targets.has_bfloat16_tiles(target):
        return (
            "on an Intel CPU without AMX, the cpu back end gains from bfloat16 only in products of a few rows; "
            "leave `precision` out unless the model has such products"
        )
    return None
