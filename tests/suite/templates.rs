//! Every reply is scored after the prompt that transformers gives for it, and a tuned model keeps what it learned.

use crate::common::{
    Folder, Outcome, assert_contains, chat_model, fixture, learned_text, model_with, survey, test_data, write_records,
};
use serde_json::{Value, json};

/// For each reply: the tokens in its prompt, its own, and the CRC-32 of both. tests/fixtures/make_chat_fixtures.py.
fn replies(survey: &Value) -> Vec<Value> {
    let mut found = Vec::new();
    for sample in survey["samples"].as_array().unwrap() {
        let mut tokens = Vec::<u32>::new();
        for stretch in sample.as_array().unwrap() {
            let before = tokens.len();
            tokens.extend(serde_json::from_value::<Vec<u32>>(stretch["tokens"].clone()).unwrap());
            if stretch["learned"] == true {
                found.push(json!([before, tokens.len() - before, crc32fast::hash(bytemuck::cast_slice(&tokens))]));
            }
        }
    }
    found
}

fn check_against_transformers(templates: &[String]) {
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("chat/expected.json")).unwrap()).unwrap();
    let rows = std::fs::read_to_string(fixture("chat/conversations.jsonl")).unwrap();
    for tokenizer in ["byte-level", "pieces"] {
        let folder = model_with(tokenizer);
        for template in templates.iter().map(std::path::Path::new) {
            folder.write("model/chat_template.jinja", std::fs::read(template).unwrap());
            let name = format!("{} {tokenizer}", template.file_stem().unwrap().display());
            for (index, row) in rows.lines().enumerate() {
                folder.write("a.jsonl", row);
                match &expected[&name].as_array().unwrap()[index] {
                    Value::Null => _ = folder.run("data --model model --data a.jsonl").fails(1, &["template refuses"]),
                    expected => {
                        let read = survey(&folder, "a.jsonl --seq-len 4096");
                        assert_eq!(
                            &json!(replies(&read)),
                            expected,
                            "{name}, line {}: {:#?}",
                            index + 1,
                            learned_text(&read)
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn our_own_awkward_templates_give_transformers_tokens() {
    check_against_transformers(&["rewriting", "python"].map(|name| format!("tests/fixtures/chat/{name}.jinja")));
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn published_templates_give_transformers_tokens() {
    check_against_transformers(
        &["gemma3", "llama3_2", "qwen2_5", "qwen3"].map(|name| test_data(&format!("templates/{name}.jinja"))),
    );
}

fn conversation(turns: &[&str]) -> Value {
    let turn = |(content, role)| json!({ "role": role, "content": content });
    json!({ "messages": turns.iter().zip(["user", "assistant"].iter().cycle()).map(turn).collect::<Vec<_>>() })
}

#[test]
fn a_reply_is_found_where_the_template_writes_an_answered_turn_otherwise() {
    let folder = chat_model();
    write_records(&folder, "a.jsonl", &[conversation(&["a", "b"])]);
    let turns = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}";
    for (ending, expected) in [("[assistant] <think> ", "<think> ⟦b"), ("Now: [assistant]", "Now: [assistant]⟦ b")]
    {
        folder.write("model/chat_template.jinja", format!("{turns}{{{{ '{ending}' if add_generation_prompt }}}}"));
        let read = learned_text(&survey(&folder, "a.jsonl")).concat();
        assert!(read.ends_with(&format!("{expected}<|im_end|>⟧")), "{read}");
    }
}

#[test]
fn what_a_template_would_drop_is_placed_or_named() {
    let (folder, turn) = (chat_model(), |role: &str, content: &str| json!({ "role": role, "content": content }));
    // It names `tools` in vain, writes only calls that have no text, and drops thoughts but opens one for the model.
    let template = "{# tools #}{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>\r\n\
        {{ m.tool_calls[0].function.name if m.content is none else m.content.split('</think>')[-1] }}<|im_end|>\
        {% endfor %}{{ '<assistant>\r\n<think>\n' if add_generation_prompt }}";
    folder.write("model/chat_template.jinja", template);
    let cases = [
        (turn("assistant", "<think>\nHm.\n</think>\n\nb"), "Hm.\n</think>\n\nb"),
        (json!({ "role": "assistant", "content": "b", "thinking": "Hm." }), "Hm.\n</think>\n\nb"),
        (json!({ "role": "assistant", "tool_calls": [{ "name": "tides" }] }), "tides"),
    ];
    for (reply, learned) in cases {
        let messages = json!([turn("system", "s"), turn("user", "a"), turn("tool", "6"), reply]);
        write_records(&folder, "a.jsonl", &[json!({ "messages": messages, "tools": [{ "name": "tides" }] })]);
        let shown = folder.run("data --model model --json --val-fraction 0 --data a.jsonl");
        assert_contains(&shown.stderr, &["for a system message", "for `tools`", "for the results of tools"]);
        assert_eq!(shown.stderr.matches("no place for").count(), 3, "{}", shown.stderr);
        let expected = format!("<user>\na<|im_end|><assistant>\n<think>\n⟦{learned}<|im_end|>⟧");
        assert_eq!(learned_text(&shown.json()), [expected]);
    }

    let thinking = json!({ "role": "assistant", "content": "b", "reasoning_content": "Hm." });
    write_records(
        &folder,
        "a.jsonl",
        &[json!({ "messages": [turn("user", "a"), thinking, turn("user", "c"), turn("assistant", "d")] })],
    );
    folder.write("model/chat_template.jinja", "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}");
    assert_eq!(learned_text(&survey(&folder, "a.jsonl")), ["a⟦Hm.b</s>⟧", "aHm.bc⟦d</s>⟧"]);
    folder.write("model/chat_template.jinja", "{{ messages[0].content.swapcase() }}");
    folder.run("data --model model --data a.jsonl").fails(1, &["not supported", "swapcase"]);
}

#[test]
fn the_examples_of_one_row_stay_on_one_side_and_long_rows_are_cut() {
    let folder = chat_model();
    folder.write("model/chat_template.jinja", std::fs::read(fixture("chat/rewriting.jinja")).unwrap());
    write_records(&folder, "a.jsonl", &[conversation(&["a"; 6]), conversation(&["b"; 6])]);
    let read = folder.run("data --model model --data a.jsonl --json").json();
    assert_eq!([&read["kept"], &read["examples"], &read["validation_examples"], &read["cut"]], [2, 3, 3, 0]);
    // If each of these replies were looked for, it would take hours.
    write_records(&folder, "a.jsonl", &[conversation(&["a"; 30_000])]);
    let read = survey(&folder, "a.jsonl --seq-len 64");
    assert_eq!([&read["kept"], &read["cut"]], [1, 1]);
}

#[test]
fn a_spelled_out_special_token_loses_no_character_when_it_stays_text() {
    let (folder, reply) = (chat_model(), "a\u{10fffd}b<|im_end|>\u{10fffc}c</s>");
    write_records(&folder, "a.jsonl", &[conversation(&["<|im_end|>", reply])]);
    let read = survey(&folder, "a.jsonl --literal-special-tokens");
    let mut plain = tokenizers::Tokenizer::from_file(fixture("chat/byte-level.json")).unwrap();
    plain.set_encode_special_tokens(true);
    let expected =
        [plain.encode(reply, false).unwrap().get_ids(), &[plain.token_to_id("<|im_end|>").unwrap()]].concat();
    assert_eq!(read["samples"][0][1]["tokens"], json!(expected));
}

#[test]
fn a_run_keeps_the_date_on_which_it_began() {
    let folder = chat_model();
    let template = "{{ strftime_now('%Y-%m-%d, %B') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}";
    folder.write("model/chat_template.jinja", template);
    write_records(&folder, "a.jsonl", &[conversation(&["a", "b"])]);
    folder.run("train --model model --data a.jsonl --val-fraction 0 --steps 1 --device cpu --out run").succeeds();
    let stored: Value = serde_json::from_slice(&folder.read("run/run.json")).unwrap();
    let began: chrono::NaiveDate = stored["data_options"]["settled"]["date"].as_str().unwrap().parse().unwrap();
    assert!((chrono::Local::now().date_naive() - began).num_days().abs() <= 1);
    folder.run("train --resume run --steps 2 --device cpu").succeeds();
    folder.edit_json("run/run.json", |run| run["data_options"]["settled"]["date"] = "1999-01-01".into());
    folder.run("train --resume run --steps 3 --device cpu").fails(1, &["the data has changed"]);
}

const TUNE: &str =
    "--data a.jsonl --val-fraction 0 --sample-every 0 --steps 200 --batch-size 2 --lr 5e-3 --device cpu --out run";

fn answer(folder: &Folder, model: &str, message: &str) -> Value {
    let input = std::fs::File::open(folder.write("input", message)).unwrap();
    let mut command =
        folder.command(&format!("chat --model {model} --temperature 0 --max-tokens 12 --json --device cpu"));
    Outcome::of(command.stdin(input)).json()["text"].take()
}

fn json_file(folder: &Folder, name: &str) -> Value {
    serde_json::from_slice(&folder.read(name)).unwrap()
}

#[test]
fn a_base_model_learns_the_token_that_closes_a_turn_and_stops_there() {
    let (folder, tokenizer) =
        (chat_model(), tokenizers::Tokenizer::from_file(fixture("chat/byte-level.json")).unwrap());
    let [end, closing, other] = ["</s>", "<|im_end|>", "!"].map(|token| tokenizer.token_to_id(token).unwrap());
    write_records(&folder, "a.jsonl", &[conversation(&["cat", "meow!?"]), conversation(&["dog", "woof"])]);
    folder.run(&format!("train --model model {TUNE}")).succeeds();
    folder.run("export --model run --format hf --out tuned").succeeds();
    assert_eq!(json_file(&folder, "tuned/generation_config.json")["eos_token_id"], json!([end, closing]));
    folder.run("export --model run --format gguf --out tuned.gguf").succeeds();
    let key = [&b"tokenizer.ggml.eot_token_id"[..], &4u32.to_le_bytes(), &closing.to_le_bytes()].concat();
    assert!(folder.read("tuned.gguf").windows(key.len()).any(|bytes| bytes == key));

    std::fs::remove_file(folder.path("tuned/generation_config.json")).unwrap();
    assert_eq!(answer(&folder, "tuned", "cat"), "meow!?");
    folder.write("tuned/generation_config.json", json!({ "eos_token_id": [other] }).to_string());
    assert_eq!(answer(&folder, "tuned", "cat"), "meow");
}

#[test]
fn a_model_without_a_template_is_exported_with_the_layout_that_it_learned() {
    let bare = [("2+2=", "4"), ("3+3=", "6")]
        .map(|(prompt, completion)| json!({ "prompt": prompt, "completion": completion }));
    let turns = [conversation(&["2+2=", "4"]), conversation(&["3+3=", "6"])];
    let cases = [
        (bare.to_vec(), "3+3=", "6"),
        (turns.to_vec(), "User: 3+3=\nAssistant:", " 6"),
        (vec![bare[0].clone(), turns[1].clone()], "User: 3+3=\nAssistant:", " 6"),
    ];
    for (records, prompt, reply) in cases {
        let folder = Folder::new();
        write_records(&folder, "a.jsonl", &records);
        folder.run(&format!("train --layers 1 --heads 2 --width 32 --context 48 {TUNE}")).succeeds();
        folder.run("train --resume run --steps 201 --device cpu").succeeds();
        folder.run("export --model run --format hf --out tuned").succeeds();
        let mut jinja = minijinja::Environment::new();
        jinja
            .add_template_owned(
                "chat",
                json_file(&folder, "tuned/tokenizer_config.json")["chat_template"].as_str().unwrap().to_owned(),
            )
            .unwrap();
        let variables = json!({ "messages": conversation(&["3+3="])["messages"], "add_generation_prompt": true });
        assert_eq!(jinja.get_template("chat").unwrap().render(variables).unwrap(), prompt);
        assert_eq!(json_file(&folder, "tuned/generation_config.json")["eos_token_id"], 256);
        assert_eq!(answer(&folder, "tuned", "3+3="), reply);
    }
}
