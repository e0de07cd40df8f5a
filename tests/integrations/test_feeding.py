from tests.integrations.training import make_loader, write_corpus


def test_a_bookmark_gives_the_state_as_of_its_call(tmp_path):
    loader = make_loader(write_corpus(tmp_path))
    marks = [(loader.bookmark(), loader.state_dict())]
    for _ in range(2):
        marks += [(loader.bookmark(), loader.state_dict()) for _ in loader]
        marks.append((loader.bookmark(), loader.state_dict()))
    assert [bookmark() for bookmark, _ in marks] == [state for _, state in marks]
