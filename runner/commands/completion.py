"""Tab completion. Hydra's own shell scripts answer only for `python FILE.py`, so these stand in for them."""

import os

from runner.config.search_path import Root
from runner.config.show import completions
from runner.errors import UsageError

_BASH = """_runner_complete() {
    [[ "$COMP_LINE" == *" -m runner "* ]] || return
    COMPREPLY=($(COMP_LINE="${COMP_LINE:0:$COMP_POINT}" "${COMP_WORDS[0]}" -m runner -sc query=bash 2>/dev/null))
}
COMP_WORDBREAKS=${COMP_WORDBREAKS//=}
complete -o nospace -o default -F _runner_complete python python3"""
_FISH = """function _runner_complete
    set -lx COMP_LINE (commandline -cp)
    set -l words (commandline -cpo)
    command $words[1] -m runner -sc query=fish 2>/dev/null
end
complete -c python -c python3 -n 'string match -q -- "* -m runner *" (commandline -cp)' -x -a '(_runner_complete)'"""
_SCRIPTS = {
    "install=bash": _BASH,
    "install=zsh": f"autoload -Uz bashcompinit && bashcompinit\n{_BASH}",
    "install=fish": _FISH,
    "uninstall=bash": "complete -r python python3; unset -f _runner_complete",
    "uninstall=zsh": "compdef -d python python3; unset -f _runner_complete",
    "uninstall=fish": "function _runner_complete; end",
}


def complete(request: list[str]) -> None:
    """Print a script for `install=SHELL` or `uninstall=SHELL`, or for `query=SHELL` the completions of $COMP_LINE."""
    asked = " ".join(request)
    if asked in _SCRIPTS:
        print(_SCRIPTS[asked])
    elif asked in ("query=bash", "query=zsh", "query=fish"):
        print(*_candidates(os.environ.get("COMP_LINE", "")), sep="\n")
    else:
        raise UsageError(f"--shell-completion takes one of: {', '.join(_SCRIPTS)}.")


def _candidates(line: str) -> list[str]:
    *words, last = line.partition(" runner ")[2].split(" ")
    if last.startswith("-"):
        return []
    following = dict(zip(words, words[1:], strict=False))

    def flag(*names: str) -> list[str]:
        return [following[name] for name in names if name in following]

    name, path = (next(iter(flag(*names)), None) for names in [("--config-name", "-cn"), ("--config-path", "-cp")])
    overrides = [word for word in words if "=" in word and not word.startswith("-")]
    return completions([*overrides, last], Root.of(name, path, flag("--config-dir", "-cd")))
