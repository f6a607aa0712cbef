"""`leo.recipes` for Python that is started in a clone. In a wheel, the package of this name takes precedence."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.with_name("recipes"))]
