"""What the sandbox has stopped, as the report says it."""

import json
from pathlib import Path
from typing import NamedTuple

from stoker.console import Text
from stoker.doctor.observe.stops import STOPS_FILE

MOST_SHOWN = 12
KINDS = {
    "request": Text("the request", "请求"),
    "data": Text("sending data to", "发送数据到"),
    "program": Text("the program", "程序"),
    "call": Text("the call", "调用"),
}


class Stop(NamedTuple):
    kind: str
    what: str
    where: str | None


def read_stops(shared: Path) -> list[Stop]:
    path = shared / STOPS_FILE
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Stop(**json.loads(line)) for line in lines]


def describe_stops(stops: list[Stop]) -> list[Text]:
    """One line for each place in the script, since a loop may upload at every step."""
    places: dict[tuple[str, str], list[Stop]] = {}
    for stop in dict.fromkeys(stops):
        places.setdefault((stop.kind, stop.where or stop.what), []).append(stop)
    if not places:
        return []
    lines = [
        Text(
            "Stopped before it could upload, or change anything outside the sandbox. None of this "
            "happened, so what depends on it may differ from a real run:",
            "以下操作可能上传数据或改动沙箱之外的内容，已被事先拦下。它们都没有发生，"
            "依赖它们的部分可能与真实运行不同：",
        )
    ]
    for (kind, what, where), *others in list(places.values())[:MOST_SHOWN]:
        place = Text(where, where) if where else Text("in a library", "在某个库中")
        more = Text(f" (and {len(others)} more)", f"（另有 {len(others)} 个）")
        more = more if others else Text("")
        lines.append(
            Text(
                f"  {place}: {KINDS[kind]} `{what}`{more}",
                f"  {place.zh}：{KINDS[kind].zh} `{what}`{more.zh}",
            )
        )
    if (left := len(places) - MOST_SHOWN) > 0:
        lines.append(Text(f"  and at {left} more place(s)", f"  另有 {left} 处"))
    return lines
