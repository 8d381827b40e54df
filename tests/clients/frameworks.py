"""Clients at their defaults, against the scripted model of tests/suite/server at an address."""

import os
import pathlib
import sys
import unittest
from typing import Literal

import pydantic

URL = f"http://{sys.argv.pop()}/v1"
# The packages read these as they are imported. None may trace, report or download.
os.environ |= {"OPENAI_BASE_URL": URL, "OPENAI_API_BASE": URL, "OPENAI_API_KEY": "none"}
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OTEL_SDK_DISABLED": "true"}
os.environ |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True", "DO_NOT_TRACK": "1"}

CHAT, EMBEDDER, HELLO, SUNNY = "gpt-4o", "text-embedding-3-small", "Hello.", "It is sunny."
ASK = [{"role": "user", "content": "Hi"}]
FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def only_the_server(event: str, arguments: tuple[object, ...]) -> None:
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"a client looked for {arguments[0]!r}")


sys.addaudithook(only_the_server)


class Pet(pydantic.BaseModel):
    """An animal."""

    kind: Literal["cat", "dog"]
    tame: bool


class Weather(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """Tells a city's weather."""
    return "sunny" if city == "Oslo" else "unknown"


class Clients(unittest.IsolatedAsyncioTestCase):
    def test_openai_chat(self) -> None:
        import openai

        chat = openai.OpenAI(_strict_response_validation=True).chat.completions
        self.assertEqual(chat.create(model=CHAT, messages=ASK).choices[0].message.content, HELLO)
        tools = [openai.pydantic_function_tool(Weather, name="weather")]
        with chat.stream(model=CHAT, messages=ASK, tools=tools, response_format=Pet) as stream:
            said = stream.get_final_completion().choices[0].message
        (call,) = said.tool_calls
        result = weather(call.function.parsed_arguments.city)
        turns = [*ASK, said, {"role": "tool", "tool_call_id": call.id, "content": result}]
        told = chat.parse(model=CHAT, messages=turns, tools=tools)
        self.assertEqual(told.choices[0].message.content, SUNNY)
        pet = chat.parse(model=CHAT, messages=turns, response_format=Pet)
        self.assertIsInstance(pet.choices[0].message.parsed, Pet)

    def test_openai_responses(self) -> None:
        import openai

        responses = openai.OpenAI(_strict_response_validation=True).responses
        with responses.stream(model=CHAT, input="Hi", reasoning={"effort": "high"}) as stream:
            thought = stream.get_final_response()
        self.assertEqual(
            [thought.output[0].content[0].text, thought.output_text], ["Hm.", "Hello!"]
        )
        self.assertEqual(responses.retrieve(thought.id).output_text, "Hello!")
        tools = [openai.pydantic_function_tool(Weather, name="weather")]
        with responses.stream(model=CHAT, input="Hi", tools=tools) as stream:
            called = stream.get_final_response()
        (call,) = called.output
        result = {"type": "function_call_output", "call_id": call.call_id}
        result["output"] = weather(call.parsed_arguments.city)
        told = responses.create(model=CHAT, input=[result], previous_response_id=called.id)
        self.assertEqual(told.output_text, SUNNY)
        pet = responses.parse(model=CHAT, input="Hi", text_format=Pet)
        self.assertIsInstance(pet.output_parsed, Pet)

    def test_openai_embeddings_and_audio(self) -> None:
        import openai
        from openai.types.audio import TranscriptionVerbose, TranslationVerbose

        client = openai.OpenAI()
        short = client.embeddings.create(model=EMBEDDER, input="the", dimensions=8)
        self.assertEqual(len(short.data[0].embedding), 8)
        ask = {"model": "whisper-1", "response_format": "verbose_json"}
        heard = client.audio.transcriptions.with_raw_response.create(
            **ask, file=FIXTURES / "families/long.flac", timestamp_granularities=["word", "segment"]
        )
        heard = TranscriptionVerbose.model_validate_json(heard.text)
        self.assertTrue(heard.words and heard.segments)
        english = client.audio.translations.with_raw_response.create(
            **ask, file=FIXTURES / "audio/live.webm"
        )
        self.assertTrue(TranslationVerbose.model_validate_json(english.text).segments)

    async def test_agents(self) -> None:
        from agents import Agent, Runner, function_tool

        plain = Agent(name="a", instructions="Be kind.", model=CHAT)
        self.assertEqual((await Runner.run(plain, "Hi")).final_output, HELLO)
        helper = plain.clone(tools=[function_tool(weather)])
        self.assertEqual((await Runner.run(helper, "Hi")).final_output, SUNNY)
        events = Runner.run_streamed(helper, "Hi").stream_events()
        raw = [it.data async for it in events if it.type == "raw_response_event"]
        self.assertEqual("".join(it.delta for it in raw if "text.delta" in it.type), SUNNY)
        pet = await Runner.run(helper.clone(output_type=Pet), "Hi")
        self.assertEqual((type(pet.final_output), len(pet.new_items)), (Pet, 3))

    def test_langchain(self) -> None:
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI, OpenAIEmbeddings

        for options in {}, {"use_responses_api": True}:
            model = ChatOpenAI(model=CHAT, **options)
            self.assertEqual(model.invoke("Hi").text, HELLO)
            self.assertEqual("".join(it.text for it in model.stream("Hi")), HELLO)
            turns = create_agent(model, [weather]).invoke({"messages": ASK})["messages"]
            self.assertEqual(turns[-1].text, SUNNY)
            self.assertIsInstance(model.with_structured_output(Pet).invoke("Hi"), Pet)
        # By default it would download tiktoken's vocabulary, and send those tokens.
        embedder = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False)
        self.assertEqual([len(it) for it in embedder.embed_documents(["the", "hats"])], [80, 80])

    async def test_llama_index(self) -> None:
        from llama_index.core import PromptTemplate
        from llama_index.core.agent.workflow import FunctionAgent
        from llama_index.core.llms import ChatMessage
        from llama_index.embeddings.openai import OpenAIEmbedding
        from llama_index.llms.openai import OpenAI, OpenAIResponses

        for model in OpenAI(model=CHAT), OpenAIResponses(model=CHAT):
            turns = [ChatMessage("Hi")]
            self.assertEqual(model.chat(turns).message.content, HELLO)
            self.assertEqual("".join(it.delta for it in model.stream_chat(turns)), HELLO)
            self.assertEqual(str(await FunctionAgent(llm=model, tools=[weather]).run("Hi")), SUNNY)
            self.assertIsInstance(model.structured_predict(Pet, PromptTemplate("Hi")), Pet)
        self.assertEqual(len(OpenAIEmbedding(model=EMBEDDER).get_text_embedding("the")), 80)

    async def test_pydantic_ai(self) -> None:
        from pydantic_ai import Agent, Embedder

        for model in f"openai:{CHAT}", f"openai-chat:{CHAT}":
            self.assertEqual((await Agent(model).run("Hi")).output, HELLO)
            async with Agent(model, tools=[weather]).run_stream("Hi") as stream:
                self.assertEqual(await stream.get_output(), SUNNY)
            self.assertIsInstance((await Agent(model, output_type=Pet).run("Hi")).output, Pet)
        self.assertEqual(len((await Embedder(f"openai:{EMBEDDER}").embed_query("the"))[0]), 80)

    def test_litellm(self) -> None:
        import litellm

        litellm.telemetry = False
        self.assertEqual(litellm.completion(CHAT, ASK).choices[0].message.content, HELLO)
        chunks = litellm.completion(CHAT, ASK, stream=True)
        self.assertEqual("".join(it.choices[0].delta.content or "" for it in chunks), HELLO)
        function = {"name": "weather", "parameters": Weather.model_json_schema()}
        tools = [{"type": "function", "function": function}]
        said = litellm.completion(CHAT, ASK, tools=tools).choices[0].message
        (call,) = said.tool_calls
        result = weather(Weather.model_validate_json(call.function.arguments).city)
        turns = [*ASK, said, {"role": "tool", "tool_call_id": call.id, "content": result}]
        told = litellm.completion(CHAT, turns, tools=tools)
        self.assertEqual(told.choices[0].message.content, SUNNY)
        pet = litellm.completion(CHAT, ASK, response_format=Pet)
        Pet.model_validate_json(pet.choices[0].message.content)
        self.assertEqual(litellm.responses("Hi", CHAT).output_text, HELLO)
        self.assertEqual(len(litellm.embedding(EMBEDDER, ["the"]).data[0]["embedding"]), 80)


unittest.main()
