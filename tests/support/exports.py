"""Checks an exported script from inside the kernel that wrote it."""

from cell_code import cell_text


@cell_text
def CHECKING():
    global exported

    def exported(fn, *args, **options):
        """Gives the script's text, once ruff has passed it, and its variables, once it has run as a module."""
        import subprocess
        import tempfile

        folder = nbddp.export(fn, tempfile.mkdtemp(dir="."), args, **options)
        text = (folder / "train.py").read_text()
        lint = subprocess.run(
            [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", folder], capture_output=True
        )
        assert lint.returncode == 0, f"{text}\n{lint.stdout.decode()}{lint.stderr.decode()}"
        variables = {"__name__": "exported", "__file__": str(folder / "train.py")}
        sys.modules["exported"] = type(sys)("exported")
        try:
            exec(compile(text, variables["__file__"], "exec", dont_inherit=True), variables)
        except Exception as error:
            error.add_note(text)
            raise
        finally:
            del sys.modules["exported"]
        return text, variables
