"""Images and video: from a task's files to the embeddings that a decoder reads.

A picture is decoded and resized once, before it is stored (sources.py, images.py, videos.py and
preparer.py), and from then on it is a `MediaItem`. In a message it is a media tag (media_tags.py),
and in a row of tokens a run of placeholder ids (placeholders.py). embedder.py runs the vision
encoder and puts its features at those ids. All that differs between models is in families/.
"""
