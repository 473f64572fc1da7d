from cmt_dense.viz import drawing as text


def test_a_name_is_drawn_or_spelled_out_but_never_blank(monkeypatch):
    only_dejavu = text._font_files()[:1]
    monkeypatch.setattr(text, "_font_files", lambda: only_dejavu)
    assert text.lettering("żubr Ω ёж", 12)[0] == "żubr Ω ёж"
    assert text.lettering("三角\n", 12)[0] == "U+4E09 U+89D2 U+000A"
