"""OpenAI's own package against the server at the given address. tests/suite/server runs it."""

import json
import pathlib
import sys
import unittest
from typing import Literal

import openai
import pydantic

URL = f"http://{sys.argv.pop()}/v1"
CLIENT = openai.OpenAI(base_url=URL, api_key="sesame", max_retries=0)
EXPECTED = json.loads(pathlib.Path("expected.json").read_bytes())
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "the cat"}]}
GREEDY = ASK | {"temperature": 0, "max_completion_tokens": 12, "logit_bias": {"1": -100}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


class Client(unittest.TestCase):
    def test_models(self) -> None:
        self.assertEqual([it.id for it in CLIENT.models.list()][:2], ["tiny", "bert"])
        self.assertEqual(CLIENT.models.retrieve("bert").object, "model")

    def test_chat(self) -> None:
        answer = CLIENT.chat.completions.create(**GREEDY, logprobs=True, top_logprobs=3)
        (choice,) = answer.choices
        self.assertEqual(choice.message.content, EXPECTED["chat"])
        self.assertEqual((choice.finish_reason, answer.usage.completion_tokens), ("length", 12))
        spelled = b"".join(bytes(it.bytes) for it in choice.logprobs.content)
        self.assertEqual(spelled.decode(errors="replace"), EXPECTED["chat"])
        self.assertEqual({len(it.top_logprobs) for it in choice.logprobs.content}, {3})

    def test_streamed_chat(self) -> None:
        usage = {"include_usage": True}
        *chunks, last = CLIENT.chat.completions.create(**GREEDY, stream=True, stream_options=usage)
        self.assertEqual(chunks[0].choices[0].delta.role, "assistant")
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        self.assertEqual((text, last.usage.completion_tokens), (EXPECTED["chat"], 12))

    def test_completions(self) -> None:
        ask = {"model": "tiny", "prompt": "the", "seed": 1, "logit_bias": {"1": -100}}
        (whole,) = CLIENT.completions.create(**ask, logprobs=2).choices
        self.assertEqual(len(whole.logprobs.token_logprobs), 16)
        stop = whole.text[6:8]
        chunks = list(CLIENT.completions.create(**ask, stop=[stop], stream=True))
        self.assertEqual("".join(it.choices[0].text for it in chunks), whole.text.split(stop)[0])
        self.assertEqual(chunks[-1].choices[0].finish_reason, "stop")

    def test_structured_output(self) -> None:
        answer = CLIENT.chat.completions.parse(**ASK, response_format=Pet)
        self.assertIsInstance(answer.choices[0].message.parsed, Pet)

    def test_a_streamed_tool_call_and_its_answer(self) -> None:
        tools = [openai.pydantic_function_tool(Pet)]
        wanted = {"type": "function", "function": {"name": "Pet"}}
        with CLIENT.chat.completions.stream(**ASK, tools=tools, tool_choice=wanted) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        self.assertEqual(choice.finish_reason, "tool_calls")
        self.assertIsInstance(call.function.parsed_arguments, Pet)
        result = {"role": "tool", "tool_call_id": call.id, "content": "fed"}
        messages = [*ASK["messages"], choice.message, result]
        after = CLIENT.chat.completions.create(**(GREEDY | {"messages": messages}))
        self.assertEqual(after.usage.completion_tokens, 12)

    def test_embeddings(self) -> None:
        # Without a format, the package asks for base64.
        for options in ({}, {"encoding_format": "float"}):
            answer = CLIENT.embeddings.create(model="bert", input=["of", "the hats"], **options)
            pairs = zip(answer.data[1].embedding, EXPECTED["embedding"], strict=True)
            self.assertLess(max(abs(got - expected) for got, expected in pairs), 1e-5)

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as refused:
            CLIENT.chat.completions.create(**ASK, modalities=["audio"])
        self.assertEqual(refused.exception.param, "modalities")
        with self.assertRaises(openai.NotFoundError):
            CLIENT.completions.create(model="large", prompt="a")
        with self.assertRaises(openai.AuthenticationError):
            CLIENT.with_options(api_key="wrong").models.list()


unittest.main()
