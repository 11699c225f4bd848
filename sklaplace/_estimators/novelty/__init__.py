"""``NoveltyDetector`` and its parts."""
