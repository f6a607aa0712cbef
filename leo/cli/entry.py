"""Dispatching to a command, and reporting expected errors without a traceback."""

import atexit
import gc
import inspect
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

import jax

from leo.checks import UsageError, resolve_name
from leo.cli import commands, flags, training
from leo.run import Diverged, Recipe, Stopped
from leo.storage.files import enable_compilation_cache

_COMMANDS = {"resume": training.resume, **commands.COMMANDS}


def main(recipe: Recipe | None = None, args: Sequence[str] | None = None) -> None:
    """Run the `leo-rl` command, or train `recipe` if it is given. `args` defaults to the command line's."""
    args = list(sys.argv[1:] if args is None else args)
    enable_compilation_cache()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Craftax compiles many small programs
    # Tracing creates millions of objects. At the default threshold, garbage collection takes a quarter of its time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # the collection at exit would add 0.4 s to every command
    _silence_orbax_errors()
    try:
        if recipe is not None:
            training.train(args, recipe)
        elif not args or args[0] in flags.HELP:
            print(_format_usage())
        elif args[0] == "--version":
            print(f"leo-rl {metadata.version('leo-rl')}")
        elif (name := resolve_name("command", args[0], ["train", *_COMMANDS])) == "train":
            training.train(args[1:])
        else:
            flags.call(_COMMANDS[name], f"leo-rl {name}", args[1:])
    except BrokenPipeError:  # a reader such as `head` closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, Diverged, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Stopped as stop:
        sys.exit(128 + stop.args[0])
    except KeyboardInterrupt:  # terminate by the signal, because a normal exit waits for XLA's threads
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _silence_orbax_errors() -> None:
    """Orbax logs each error that it also raises, and then each pending write prints a traceback."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    default_hook = sys.unraisablehook
    sys.unraisablehook = lambda info: None if str(info.exc_value) == "Event loop is closed" else default_hook(info)


def _format_usage() -> str:
    summaries = {
        name: (inspect.getdoc(f) or "").splitlines()[0] for name, f in ({"train": training.train} | _COMMANDS).items()
    }
    listing = "\n".join(f"  {name:<9}{summary}" for name, summary in summaries.items())
    header = "usage: leo-rl COMMAND ...\n       leo-rl --version\n\nAll-goals reinforcement learning."
    return f"{header}\n\n{listing}\n\nEach command takes --help."
