"""Turns the user's calibration data into feeds: dicts from input names to arrays, each for one run of the model.

    what the user gives -> sources.py, formats.py -> Source -> layout.py -> Feeds

A *source* holds arrays that belong together, such as those of one .npz file, and a *column* is one of those arrays,
which is read only on demand. ``processors.py`` and ``images.py`` make sources of text, audio and photos. ``random.py``
makes sources when there is no data, and ``rollout.py`` adds the state that the data of a stateful model leaves out.
"""
