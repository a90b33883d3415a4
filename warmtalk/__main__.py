"""The entry point of the `warmtalk` command, and of `python -m warmtalk`.

The command itself is app/cli/. It is started from here, by name, because a user's own `app` may hide that package.
"""

from pkgutil import resolve_name

from warmtalk.system.packages import pin_sibling_packages


def main() -> None:
    pin_sibling_packages()
    resolve_name("app.cli.main:main")()


if __name__ == "__main__":
    main()
