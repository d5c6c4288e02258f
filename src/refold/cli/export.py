"""`refold export`: an ONNX file, which takes its name only once it has given the right results."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from refold import onnx
from refold.cli.model import Files, Job, Model, Named, fill_at_random
from refold.cli.terminal import Rows, progress_bar, say
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.types import Shape
from refold.onnx.exporter.proto import extra
from refold.support.text import format_bytes

TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2  # of an output's largest magnitude


def export(
    files: Files,
    shapes: Named[Shape],
    dtypes: Named[str],
    output: Path | None,
    dynamic_batch: bool,
    fp16: bool,
    no_check: bool,
) -> None:
    if output is None:
        output = Path(f"{files.name}.onnx")
    files.require_writable(output)
    if output.exists() and not output.is_file():
        raise Error(f"cannot save {output}: it is not a plain file")
    model = Model(files)
    job = model.job(shapes, dtypes, inference=True)
    model.require_params(job.inputs)
    target = output.resolve()
    try:
        with TemporaryDirectory(".refold", dir=target.parent) as folder, progress_bar() as advance:
            draft = Path(folder, target.name)
            advance("Exporting", None)
            onnx.export(
                model.symbol,
                model.params,
                job.shapes,
                draft,
                dtypes=job.dtypes,
                dynamic_batch=dynamic_batch,
                fp16=fp16,
            )
            advance("Checking with ONNX Runtime", None)
            differences = [] if no_check else _check(job, draft, fp16)
            size = sum(file.stat().st_size for file in draft.parent.iterdir())
            for file in list(draft.parent.iterdir()):  # large weights are in a second one
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise Error(f"cannot save {output}: {error.strerror or error}") from None

    say(f"Wrote {output} ({format_bytes(size)})", "bold")
    if differences:
        say("On random inputs, ONNX Runtime agrees with the native result:")
        rows = Rows("output", ">relative difference")
        for name, difference in differences:
            rows.add(name, f"{difference:.1e}")
        rows.show()


def _check(job: Job, file: Path, fp16: bool) -> list[tuple[str, float]]:
    """Runs the export on random inputs, and returns each output's name and relative difference.

    Raises Error if one differs too much from the native result.
    """
    runtime = extra("onnxruntime")
    executor, unset = job.bind()
    inputs = fill_at_random(unset)
    native = [np.asarray(output) for output in executor.forward()]
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised too
    advice = "Nothing was written; --no-check writes it regardless"
    try:
        session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        exported = session.run(
            None, {port.name: inputs[port.name] for port in session.get_inputs()}
        )
    except Exception as error:  # its errors have no base of their own
        raise Error(f"ONNX Runtime cannot run the export: {str(error).strip()}. {advice}") from None
    half = fp16 or any(x.dtype == np.float16 for x in job.model.params.values())
    names = job.symbol.list_outputs()
    differences = list(zip(names, map(_difference, native, exported), strict=True))
    for name, difference in differences:
        if difference > (HALF_TOLERANCE if half else TOLERANCE):
            raise Error(f"in the export, {name!r} is off by {difference:.1e} of its size. {advice}")
    return differences


def _difference(native: Array, exported: Array) -> float:
    """The largest difference, relative to the largest native value.

    It is infinite if the shapes differ, or if only one of the two is finite somewhere.
    """
    native, exported = native.astype(float), exported.astype(float)
    finite = np.isfinite(native)
    if native.shape != exported.shape or (finite != np.isfinite(exported)).any():
        return math.inf
    native, exported = native[finite], exported[finite]
    return float(abs(native - exported).max(initial=0) / (abs(native).max(initial=0) or 1))
