"""SmolVLM2: SmolVLM's tiles, and clips in the words that it was trained on."""

from datetime import timedelta

from rollbook_core.models.vision.families.smolvlm import SmolVlm

_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class SmolVlm2(SmolVlm):
    name = "SmolVLM2"
    model_types = ("smolvlm",)
    clip_opens_with_text = True

    def clip_text(self, times: tuple[float, ...], frame: str) -> str:
        from transformers.models.smolvlm import processing_smolvlm as stock

        duration = timedelta(seconds=int(round(times[1] * len(times), 3)))
        text: str = stock.DEFAULT_VIDEO_INTRO.format(
            frame_count=_in_words(len(times)), video_duration=duration
        )
        for time in times:
            minutes, seconds = divmod(int(time), 60)
            text += stock.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}")
            text += frame
        return f"{text}{stock.DEFAULT_MEDIA_OUTTRO}"


def _in_words(count: int) -> str:
    """As its own processor spells a count. It was trained on at most 64 frames."""
    if count < len(_UNITS):
        return _UNITS[count]
    tens, units = divmod(count, 10)
    if tens > 9:
        return str(count)
    return _TENS[tens - 2] + (f"-{_UNITS[units]}" if units else "")
