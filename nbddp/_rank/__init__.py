"""One rank: its set-up, its jobs and its reports. Nothing here imports IPython or ipywidgets at import."""
