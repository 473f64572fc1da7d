from cmt_dense.viz import drawing as text


def test_a_name_is_drawn_or_spelled_out_but_never_blank(monkeypatch):
    only_dejavu = text._installed_fonts()[:1]
    monkeypatch.setattr(text, "_installed_fonts", lambda: only_dejavu)
    assert text.lettering("żubr Ω ёж", 12)[0] == "żubr Ω ёж"
    assert text.lettering("żubr", 12)[1].getname()[0] == "DejaVu Sans"
    assert text.lettering("bison 0.93", 12)[1].getname()[0] == "Aileron"  # in every install
    assert text.lettering("三角", 12)[0] == "U+4E09 U+89D2"
    assert text.lettering("三角\n", 12)[0] == "U+4E09 U+89D2 U+000A"
