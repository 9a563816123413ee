"""Keeps a run's cell up to date in JupyterLab and Notebook 7, after a reload, in a second tab or on a new connection.

Jupyter gives a cell's output only to the page that ran the cell, and only while that is connected. So the kernel keeps
a transcript of each cell that shows a run, and a page asks for it:

    the kernel's IOPub socket ──> tap.py ──> transcripts.py ──> extension/index.js: into the notebook, and its file
                                                           └──> controls.js: only on the screen, with no extension

Nothing here imports torch.
"""
