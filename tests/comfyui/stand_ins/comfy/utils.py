on_progress = None


class ProgressBar:
    def __init__(self, total):
        self.total = total

    def update_absolute(self, value):
        if on_progress:
            on_progress(value, self.total)
