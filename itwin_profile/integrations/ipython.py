"""The cell magic `%%gpu_profile`, which `%load_ext itwin_profile` adds."""

import ast
import shlex
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.display import Image, display

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.errors import ConfigError
from itwin_profile.monitor.gpu_monitor import GPUMonitor
from itwin_profile.recording.reader import open_recording
from itwin_profile.timeline.calls import load_calls
from itwin_profile.views.notebook import timeline_png

_DEFAULTS = {"warmup_time": 0}  # A cell is short, and has no imports to wait out.


@magics_class
class ProfileMagics(Magics):  # type: ignore[misc]
    """Our magics."""

    shell: Any

    @no_var_expand  # type: ignore[untyped-decorator]
    @cell_magic  # type: ignore[untyped-decorator]
    def gpu_profile(self, line: str, cell: str) -> Any:
        """Measure the GPUs while the cell runs, and show the verdict and charts below it.

        Usage: %%gpu_profile [VARIABLE] [setting=value ...]

        The summary goes into VARIABLE. An example is `%%gpu_profile before probing_interval=0.5`.
        """
        first, _, rest = cell.lstrip("\n").partition("\n")
        if first.split()[:1] == ["%%time"]:  # It runs code under a name that has no lines, so it goes around us.
            return self.shell.run_cell_magic("time", "", f"%%gpu_profile {line}\n{rest}")
        variable, monitor = _parse(line)
        statements, last = self._compile(cell)
        monitor.is_quiet = True
        try:
            with monitor:
                exec(statements, self.shell.user_global_ns, self.shell.user_ns)
                return eval(last, self.shell.user_global_ns, self.shell.user_ns)
        finally:
            with suppress_and_warn("cannot show the cell's summary"):
                self._show(monitor, variable)

    def _compile(self, cell: str) -> tuple[Any, Any]:
        """The cell's statements and its last expression, under the cell's own name and line numbers."""
        shell = self.shell
        typed, code = shell.history_manager.input_hist_raw[-1], cell.strip("\n")
        lines_above = typed[: typed.rindex(code)].count("\n") if code in typed else 1
        source = "\n" * lines_above + shell.transform_cell(cell).lstrip("\n")
        name = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";")
        last = ast.Expression(tree.body.pop().value if has_value else ast.Constant(None))
        return shell.compile(tree, name, "exec"), shell.compile(ast.fix_missing_locations(last), name, "eval")

    def _show(self, monitor: GPUMonitor, variable: str | None) -> None:
        display(summary := monitor.summary)
        if variable:
            self.shell.user_ns[variable] = summary
        calls = load_calls(open_recording(monitor.job_folder or ""))
        # The job may have earlier cells, if they logged to the same MLflow run.
        if own := [call for call in calls if call.end > (summary.started_at or 0)]:
            display(Image(timeline_png(own[-1:]), alt="The cell's GPU utilisation and power over time"))
        monitor.finish()


def _parse(line: str) -> tuple[str | None, GPUMonitor]:
    try:
        words = shlex.split(line, comments=True)
        names = [word for word in words if "=" not in word]
        if names[1:] or not all(name.isidentifier() for name in names):
            raise ConfigError("write it as %%gpu_profile [VARIABLE] [setting=value ...]")
        settings: dict[str, Any] = {**_DEFAULTS, **dict(word.split("=", 1) for word in words if "=" in word)}
        return next(iter(names), None), GPUMonitor(**settings)
    except ValueError as error:
        raise UsageError(str(error)) from None
