"""Teach four-bit SmolLM2 to answer in JSON, with LoRA. The README shows how to make its folder.

python examples/lora_smollm2.py smollm2 smollm2-json
"""

import json
import random
import sys

import stolon

# These facts are model-written and model-labelled. They show the mechanics, and are no benchmark.
FACTS = """France:Paris Japan:Tokyo Egypt:Cairo Peru:Lima Kenya:Nairobi Italy:Rome Spain:Madrid Norway:Oslo
Greece:Athens Cuba:Havana Chile:Santiago Russia:Moscow China:Beijing Ireland:Dublin Austria:Vienna
Poland:Warsaw Sweden:Stockholm Thailand:Bangkok Hungary:Budapest Germany:Berlin Portugal:Lisbon Iran:Tehran
Finland:Helsinki Denmark:Copenhagen Belgium:Brussels Ghana:Accra Nepal:Kathmandu Iraq:Baghdad"""
QUESTIONS = ["What is the capital of {}?", "Name the capital of {}.", "Which city is {} governed from?"]
HELD_OUT = 8


def chat(country, capital, question):
    answer = json.dumps({"country": country, "capital": capital})
    return [{"role": "user", "content": question.format(country)}, {"role": "assistant", "content": answer}]


def show(folder, chats):
    with stolon.LanguageModel(folder) as model:
        replies = [model.generate(each[:1], max_new_tokens=32, temperature=0).text for each in chats]
    right = sum(reply == each[1]["content"] for reply, each in zip(replies, chats, strict=True))
    print(f"{folder}: {right} of {len(chats)} held-out answers are right, in JSON. The first: {replies[0]!r}")


facts = [fact.split(":") for fact in FACTS.split()]
held_out = [chat(*fact, QUESTIONS[number % 3]) for number, fact in enumerate(facts[-HELD_OUT:])]
taught = [chat(*fact, question) for fact in facts[:-HELD_OUT] for question in QUESTIONS]
random.Random(0).shuffle(taught)

if __name__ == "__main__":
    source, tuned = sys.argv[1:]
    show(source, held_out)
    lora = stolon.LoRA(targets=["*_proj*"], rank=8, alpha=16)
    with stolon.Trainer(source, optimizer=stolon.AdamW(lr=1e-3), lora=lora, clip_norm=1) as trainer:
        batches = [trainer.encode(taught[start : start + 4]) for start in range(0, len(taught), 4)]
        trainer.fit(batches, epochs=2, validation=[trainer.encode(held_out)])
        trainer.export(tuned)
    show(tuned, held_out)
