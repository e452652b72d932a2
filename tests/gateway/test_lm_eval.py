"""lm-eval scores a task through the gateway as it does with transformers."""

import pytest

pytestmark = pytest.mark.slow

QUESTIONS = [  # the right choice comes first
    ("What is the capital of France?", ["Paris", "Madrid", "a small boat"]),
    ("What do bees make?", ["honey", "steel wire", "milk"]),
    ("Which planet do we live on?", ["Earth", "Neptune", "the Moon, mostly"]),
    ("What is 2 + 2?", ["4", "22", "seventeen"]),
    ("What is frozen water called?", ["ice", "steam", "crème brûlée"]),
    ("How is Tokyo written in Japanese?", ["東京", "Москва", "🙂"]),
    ("Which animal barks?", ["a dog", "a goldfish", "an owl"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Isaac Newton", "nobody\nat all"]),
]
TOLERANCE = 0.25  # of a choice's summed logprob, which leaves room for machines that compute in 16 bits


def choice_scores(backend, **arguments):
    """Each question's logprobs, one for each choice."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = datasets.Dataset.from_list([{"question": text, "choices": choices} for text, choices in QUESTIONS])
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(backend, arguments, tasks=[task], task_manager=manager, bootstrap_iters=0)
    return [[logprob for logprob, _ in sample["filtered_resps"]] for sample in report["samples"]["quiz"]]


@pytest.fixture(scope="module")
def reference(served):
    return choice_scores("hf", pretrained=served.model, device="cpu", dtype="float32", batch_size=8)


@pytest.mark.parametrize("sending", [{"batch_size": 1}, {"batch_size": 4, "num_concurrent": 3}])
def test_choices_score_as_with_the_hf_backend(served, reference, sending):
    url = f"{served.url}/v1/completions"
    scores = choice_scores("local-completions", model=served.model, base_url=url, tokenizer_backend="remote", **sending)
    assert len(scores) == len(QUESTIONS)
    for ours, theirs in zip(scores, reference, strict=True):
        assert ours == pytest.approx(theirs, abs=TOLERANCE)
        assert theirs[ours.index(max(ours))] > max(theirs) - TOLERANCE
