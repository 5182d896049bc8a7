"""The outputs of a finished run: its `Report`, the HTML page, charts, example images and CSV."""
