"""Reads the user's source files, without running them, for what they do before their imports."""

import ast
import dataclasses
from collections.abc import Iterator

GENERATORS = {"random", "numpy", "torch"}
_ENVIRON_WRITES = {"setdefault", "update", "pop", "clear", "putenv", "unsetenv"}
# A statement that has only these names computes the same thing at every start.
_STEADY_NAMES = {"os", "sys", "environ", "getenv", "pathlib", "Path", "str", "int", "__file__"}
_STEADY_ATTRIBUTES = _ENVIRON_WRITES | {
    *("environ", "get", "getenv", "argv", "path", "pathsep", "sep", "getcwd", "cpu_count"),
    *("join", "dirname", "abspath", "realpath", "expanduser", "Path", "parent", "parents", "resolve", "home", "cwd"),
}


@dataclasses.dataclass
class Prelude:
    """What a file's top level does that can bear on a later import."""

    imports: set[str] = dataclasses.field(default_factory=set)
    statements: list[str] = dataclasses.field(default_factory=list)  # those that set variables
    steady_variables: set[str] = dataclasses.field(default_factory=set)  # set to the same value at every start
    varying_variables: set[str] = dataclasses.field(default_factory=set)
    variables_read: set[str] = dataclasses.field(default_factory=set)  # to compute the steady ones
    seeded: set[str] = dataclasses.field(default_factory=set)  # the random generators that it may seed
    last_import_line: int = 0
    obstacle: str = ""

    def is_kept_by(self, edited: "Prelude", libraries: set[str]) -> bool:
        """An edit may add imports of `libraries`, which set no variable that they have not set already."""
        added = {each.lstrip(":").replace(":", ".").partition(".")[0] for each in edited.imports - self.imports}
        has_same_effects = (self.statements, self.seeded, "") == (edited.statements, edited.seeded, edited.obstacle)
        return has_same_effects and self.imports <= edited.imports and added <= libraries


def _runs_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _runs_at_import(child)


def _is_environ(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", "")) == "environ"


def _variables_set_by(node: ast.AST) -> list[ast.expr | None]:
    """The expressions that name them. None stands for names that the source does not show."""
    if isinstance(node, ast.Subscript) and _is_environ(node.value) and not isinstance(node.ctx, ast.Load):
        return [node.slice]
    if isinstance(node, ast.AugAssign) and _is_environ(node.target):
        return list(node.value.keys) if isinstance(node.value, ast.Dict) else [None]
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ENVIRON_WRITES):
        return []
    if node.func.attr == "update" and _is_environ(node.func.value):
        names: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        for argument in node.args:
            names += argument.keys if isinstance(argument, ast.Dict) else [None]
        return names
    if _is_environ(node.func.value) or node.func.attr.endswith("env"):
        return [node.args[0] if node.args else None]
    return []


def _is_steady(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AugAssign | ast.Delete | ast.Expr) and all(
        (not isinstance(node, ast.Name) or node.id in _STEADY_NAMES)
        and (not isinstance(node, ast.Attribute) or node.attr in _STEADY_ATTRIBUTES)
        for node in ast.walk(statement)
    )


def _patched_module(node: ast.AST, imported: set[str]) -> str:
    """As in `torch.load = ...` or `sys.modules["flash_attn"] = None`."""
    if not isinstance(node, ast.Attribute | ast.Subscript) or isinstance(node.ctx, ast.Load):
        return ""
    target = ast.unparse(node)
    root = target.partition(".")[0].partition("[")[0]
    is_harmless = "environ" in target or target.startswith(("sys.path", "sys.argv", "sys.excepthook"))
    return target if root in imported and not is_harmless else ""


def _generators_seeded_by(function: str) -> set[str]:
    package = function.partition(".")[0]
    own = "numpy" if package == "np" else package
    return {own} if own in GENERATORS else GENERATORS


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def read_prelude(source: bytes, name: str, is_script: bool) -> Prelude:
    """Raises SyntaxError or ValueError for a source that Python cannot parse."""
    statements = ast.parse(source, name).body
    importing = [index for index, each in enumerate(statements) if any(map(_is_import, _runs_at_import(each)))]
    last_import = max(importing, default=-1)
    prelude = Prelude()
    imported: set[str] = set()
    # After a module's own last import come those of the file that imports it.
    for index, statement in enumerate(statements[: last_import + 1] if is_script else statements):
        nodes = list(_runs_at_import(statement))
        if index == last_import:
            last_line = max(node.lineno for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
            prelude.last_import_line = last_line
            nodes = [node for node in nodes if not is_script or getattr(node, "lineno", 0) <= last_line]
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prelude.imports |= {f"{getattr(node, 'module', '')}:{alias.name}" for alias in node.names}
                imported |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.Call) and "seed" in ast.unparse(node.func):
                prelude.seeded |= _generators_seeded_by(ast.unparse(node.func))
            elif index < last_import and (target := _patched_module(node, imported)):
                prelude.obstacle = f"{name}:{statement.lineno} sets {target} between its imports"
        variables = [variable for node in nodes for variable in _variables_set_by(node)]
        if variables:
            _add_variables(prelude, statement, variables, name)
    return prelude


def _add_variables(prelude: Prelude, statement: ast.stmt, variables: list[ast.expr | None], name: str) -> None:
    prelude.statements.append(ast.dump(statement))
    names = {each.value for each in variables if isinstance(each, ast.Constant) and isinstance(each.value, str)}
    if len(names) < len({ast.dump(each) if each else "" for each in variables}):
        prelude.obstacle = f"{name}:{statement.lineno} sets variables whose names it computes, before an import"
    elif _is_steady(statement):
        prelude.steady_variables |= names
        prelude.variables_read |= {node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)}
    else:
        prelude.varying_variables |= names
