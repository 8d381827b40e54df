import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zmlc

TEXT = {"lengths": 40, "batches": [3]}


def assert_labels(got, run):
    for labels, expected in zip(got, run["expected"], strict=True):
        best = [(it["label"], pytest.approx(it["score"], abs=1e-4)) for it in expected["labels"]]
        assert [(it.label, it.score) for it in labels[:3]] == best


def test_a_generator_gives_the_tokens_of_transformers(family):
    path, run = family("gpt2", lengths=8, batches=1)
    generator, prompt, expected = zmlc.Generator(path), run["arguments"][-1], run["expected"]
    assert generator.encode(prompt) == expected["prompt_ids"]
    generation = generator.generate(prompt, max_tokens=12, log_probs=2)
    assert generation.finish is None and "".join(generation) == expected["text"]
    assert (generation.ids, generation.finish) == (expected["ids"], "max_tokens")
    assert generation.log_probs[0].log_prob == pytest.approx(-3.012734, abs=1e-3)
    assert generator.logits(expected["prompt_ids"]).argmax() == expected["ids"][0]
    assert generator.decode(expected["ids"]) == expected["text"]
    assert "".join(generator.generate(prompt, stop="++")) == "\ufffd\ufffd"


def test_chat_takes_openais_messages_and_every_option(llama):
    generator = zmlc.Generator(zmlc.load(llama))

    def answer(content, **options):
        generation = generator.chat([{"role": "user", "content": content}], **options)
        return "".join(generation), generation.ids

    hot = {"max_tokens": 8, "temperature": 2.0, "top_k": 50, "top_p": 0.99, "min_p": None}
    parts = [{"type": "text", "text": it} for it in ("the ", "cat")]
    assert answer("the cat", seed=1, **hot) == answer(parts, seed=1, **hot)
    assert answer("the cat", seed=1, **hot) != answer("the cat", seed=2, **hot)
    assert answer("the", max_tokens=2, logit_bias={70: 99})[1] == [70, 70]
    assert json.loads(answer("the", json_schema={"enum": [[1], "x"]})[0]) in ([1], "x")
    for error, cause, fails in [
        (zmlc.ArgumentError, "temperature", lambda: answer("the", temperature=-1)),
        (zmlc.ArgumentError, "`max_tokens` cannot", lambda: answer("the", max_tokens=-1)),
        (zmlc.ArgumentError, "text as its content", lambda: answer([{"type": "image_url"}])),
        (zmlc.ArgumentError, "role", lambda: generator.chat([{"content": "the"}])),
        (zmlc.ArgumentError, "99999", lambda: generator.generate([99999])),
        (TypeError, "no option 'heat'", lambda: answer("the", heat=1)),
    ]:
        with pytest.raises(error, match=cause):
            fails()


def test_a_draft_and_other_threads_leave_a_text_as_it_is(family):
    path, run = family("gpt2", lengths=8, batches=[1, 4])
    generator, prompt = zmlc.Generator(path, draft=path), run["arguments"][-1]

    def generate(speculate):
        generation = generator.generate(prompt, max_tokens=12, speculate=speculate)
        assert "".join(generation) == run["expected"]["text"]
        return generation

    assert generate(False).drafted_tokens == 0 and generate(True).accepted_tokens >= 6
    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(generate, [False, True, None] * 4))) == 12
    with pytest.raises(zmlc.ArgumentError, match="cache"):
        zmlc.Generator(path, cache_memory=1)


def test_an_embedder(family):
    path, run = family("sentences", **TEXT)
    embedder = zmlc.Embedder(path)
    vectors = embedder.embed(it for it in run["arguments"] * 90)
    assert np.allclose(vectors, run["expected"] * 90, atol=1e-4) and vectors.dtype == np.float32
    assert embedder.embed([]).shape == (0, embedder.dimension)
    with pytest.raises(zmlc.ArgumentError, match="takes a list"):
        embedder.embed("one text")


def test_a_text_that_is_cut_is_logged_by_its_place(family, caplog):
    texts = ["the"] * 300 + ["cat " * 50, "mat"]
    zmlc.Embedder(family("sentences", **TEXT)[0]).embed(texts)
    reranker = zmlc.Classifier(family("reranker", **TEXT)[0])
    reranker.rerank("cat", texts)
    reranker.classify(texts)
    warnings = [it for it in caplog.messages if "sees only the first" in it]
    assert [it.split()[-1] for it in warnings] == ["texts[300]"] * 3


def test_classifiers(family):
    path, run = family("bert_text", **TEXT)
    assert_labels(zmlc.Classifier(path).classify(run["arguments"][2:]), run)

    path, run = family("bert_tokens", **TEXT)
    tagged = zmlc.Classifier(path).tag(run["arguments"], entities=False)
    expected = [
        [(it["start"], it["end"], it["label"]) for it in e["tokens"]] for e in run["expected"]
    ]
    assert [[it[:3] for it in spans] for spans in tagged] == expected

    path, run = family("reranker", **TEXT)
    ranked = zmlc.Classifier(path).rerank(run["arguments"][1], run["arguments"][2:])
    assert ranked == [(it["index"], pytest.approx(it["score"], abs=1e-4)) for it in run["expected"]]


def test_images_come_as_paths_bytes_or_pixels(family, fixtures):
    images = [fixtures / "families/wide.png", (fixtures / "families/tall.png").read_bytes()]
    path, run = family("resnet")
    assert_labels(zmlc.ImageClassifier(path).classify(images), run)

    path, run = family("resnet_base", batches=3)
    embedder = zmlc.ImageEmbedder(path)
    assert np.allclose(embedder.embed(images), run["expected"], atol=1e-4)
    pixels = np.random.default_rng(0).integers(256, size=(9, 4, 3), dtype="u1")
    header = np.array([0, 0, 54, 40, 4, 9, 24 << 16 | 1, *[0] * 6], "<u4").tobytes()
    from_pixels, from_file = embedder.embed(
        [pixels, b"BM" + header + pixels[::-1, :, ::-1].tobytes()]
    )
    assert np.allclose(from_pixels, from_file, atol=1e-6)
    with pytest.raises(zmlc.ArgumentError, match="uint8"):
        embedder.embed([pixels / 255])
    with pytest.raises(zmlc.FileError, match="cases.json"):
        embedder.embed([fixtures / "families/cases.json"])


def test_a_transcriber(family, fixtures):
    path, run = family("whisper")
    whisper, short = zmlc.Transcriber(path), fixtures / "families/short.flac"
    transcript = whisper.transcribe(short)
    assert [{"text": transcript.text, "language": transcript.language}] == run["expected"]
    timed = whisper.transcribe(short.read_bytes(), language="fr", timestamps=True)
    assert (timed.text, timed.segments[0].end) == ("rzz", pytest.approx(0.48))
    hot = [whisper.transcribe(short, temperature=5, seed=it, log_probs=1) for it in (1, 1, 2)]
    assert hot[0].log_probs == hot[1].log_probs != hot[2].log_probs
    assert whisper.transcribe(np.zeros(4000), sample_rate=8000).duration == 0.5
    with pytest.raises(zmlc.ArgumentError, match="floats"):
        whisper.transcribe(np.zeros(4000, "i2"))


def test_a_chat_takes_images_as_pictures_or_as_data(family, fixtures):
    path, run = family("sees_smolvlm", lengths=16, batches=1, dtype="f32")
    wide, tall = fixtures / "families/wide.png", fixtures / "families/tall.png"

    def answer(url):
        parts = [{"type": "image", "image": wide}, {"type": "image_url", "image_url": {"url": url}}]
        turn = {"role": "user", "content": [*parts, {"type": "text", "text": run["arguments"][-1]}]}
        return "".join(zmlc.Generator(path).chat([turn], max_tokens=8))

    data = base64.b64encode(tall.read_bytes()).decode()
    assert answer(f"data:image/png;base64,{data}") == run["expected"]["text"]
    with pytest.raises(zmlc.ArgumentError, match="must be `data:"):
        answer(str(tall))


def test_objects_are_found_and_labels_may_be_the_callers(family, fixtures):
    images = [fixtures / "families/wide.png", fixtures / "families/tall.png"]
    path, run = family("detr")
    found = zmlc.Detector(path).detect(images, threshold=0.1)
    for ours, theirs in zip(found, run["expected"], strict=True):
        expected = [(it["label"], pytest.approx(it["box"], abs=1e-3)) for it in theirs["objects"]]
        assert [(it.label, list(it.box)) for it in ours] == expected

    cases = json.loads((fixtures / "families/cases.json").read_text())
    runs, labels = {it["source"]: it["runs"] for it in cases}, ["a cat", "hats", "the dog"]
    classifier = zmlc.ImageClassifier(family("siglip", batches=2)[0])
    assert_labels(classifier.zero_shot(images, labels), runs["siglip"][2])
    classifier, run = (
        zmlc.Classifier(family("bart_entailment", batches=3)[0]),
        runs["bart_entailment"][2],
    )
    assert_labels(classifier.zero_shot(run["arguments"][-1:], labels, multi_label=True), run)
