//! `chat`, over several turns.

use crate::common::{Folder, assert_contains, column, cpu, taught, write_llama};
use tilegrad::{GenerateOptions, Message, Model};

#[test]
fn a_message_may_have_several_lines() {
    let input = "cat\n/new\n\"\"\"\r\ntwo\r\nlines\r\n\"\"\"\r\n/new\n\"\"\"\ntwo\nlines";
    let run = taught().run_on_input("chat --model taught --temperature 0 --device cpu --json", input).succeeds();
    assert_eq!(column(&run.lines(), "text"), [" meow", " seen", " seen"]);
    assert_eq!(column(&run.lines(), "finish_reason"), ["stop"; 3]);
}

/// Its cache grows twice on the way.
pub fn check_turns_keep_their_cache(device: &str) {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    let input: String = (0..8).map(|turn| format!("turn {turn}\n")).collect();
    let run = folder
        .run_on_input(&format!("chat --model llama --temperature 0 --max-tokens 2 --json {device}"), &input)
        .succeeds();

    let (model, mut options) =
        (Model::load(folder.path("llama").to_str().unwrap(), &cpu(None, 1)).unwrap(), GenerateOptions::default());
    (options.temperature, options.max_tokens) = (0.0, 2);
    let (mut messages, mut earlier_prompt) = (Vec::new(), 0);
    assert_eq!(run.lines().len(), 8);
    for (message, reply) in input.lines().zip(run.lines()) {
        messages.push(Message::new("user", message));
        let afresh: String = model.chat(&messages, &options).unwrap().map(Result::unwrap).collect();
        assert_eq!(reply["text"], afresh);
        messages.push(Message::new("assistant", afresh.trim()));
        assert!(reply["cached_tokens"].as_u64().unwrap() >= earlier_prompt, "{reply}");
        earlier_prompt = reply["prompt_tokens"].as_u64().unwrap();
    }
}

#[test]
fn a_turn_computes_only_what_is_new_and_answers_as_if_afresh() {
    check_turns_keep_their_cache("--device cpu");
}

#[test]
fn a_full_context_is_announced_and_the_chat_goes_on() {
    let run = taught()
        .run_on_input("chat --model taught --temperature 0 --max-tokens 9 --device cpu --json", &"cat\n".repeat(9))
        .succeeds();
    assert_contains(&run.stderr, &["The context of 96 tokens is full"]);
    let lengths = column(&run.lines(), "prompt_tokens");
    assert!(lengths.len() == 9 && lengths.iter().all(|len| len.as_u64().unwrap() <= 96 - 9), "{lengths:?}");
    let run = taught()
        .run_on_input("chat --model taught --temperature 99 --top-k 3 --max-tokens 99 --device cpu", &"a".repeat(78));
    assert_contains(&run.succeeds().stderr, &["is full, so the end of that reply"]);
}

#[cfg(unix)]
mod with_signals {
    use super::*;
    use std::fs::File;
    use std::io::{Read, Write};
    use std::os::fd::FromRawFd;
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};

    /// With no end token, a reply of this model never ends.
    fn endless() -> (Folder, Command) {
        let folder = Folder::new();
        folder.write("text", "User: Assistant: abc\n".repeat(50));
        let flags = "--layers 1 --width 16 --context 512 --seq-len 8 --tokenizer char --steps 1 --sample-every 0";
        folder.run(&format!("train {flags} --data text --device cpu --out run")).succeeds();
        let command = folder.command("chat --model run --max-tokens 1000000000 --device cpu");
        (folder, command)
    }

    fn signal(child: &Child, name: &str) {
        assert!(Command::new("kill").args([name, &child.id().to_string()]).status().unwrap().success());
    }

    fn read_until(from: &mut impl Read, wanted: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(wanted.as_bytes()) {
            let mut byte = [0];
            from.read_exact(&mut byte)
                .unwrap_or_else(|_| panic!("no {wanted:?} in {}", String::from_utf8_lossy(&seen)));
            seen.push(byte[0]);
        }
        String::from_utf8_lossy(&seen).into_owned()
    }

    #[test]
    fn with_piped_input_a_second_ctrl_c_or_a_kill_ends_the_chat() {
        for signals in [&["-INT", "-INT"][..], &["-TERM"]] {
            let (folder, mut command) = endless();
            let input = File::open(folder.write("input", "a\nb\nc\n")).unwrap();
            let mut child = command.stdin(input).stdout(Stdio::piped()).spawn().unwrap();
            let mut output = child.stdout.take().unwrap();
            read_until(&mut output, "a");
            signal(&child, signals[0]);
            for second in &signals[1..] {
                // More than a pipe holds, so this is of the next reply.
                output.read_exact(&mut vec![0; 70_000]).unwrap();
                signal(&child, second);
            }
            std::io::copy(&mut output, &mut std::io::sink()).unwrap();
            assert_eq!(child.wait().unwrap().code(), Some(130), "{signals:?}");
        }
    }

    /// Runs `command` on a terminal of its own, and returns the other end of that.
    #[allow(unsafe_code)]
    fn on_terminal(mut command: Command) -> (Child, File) {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: `openpty` fills in two new descriptors, and the child makes only system calls before it runs.
        unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, std::ptr::null_mut(), std::ptr::null_mut(), std::ptr::null_mut()),
                0
            );
            let [ours, theirs] = [ours, theirs].map(|end| File::from_raw_fd(end).try_clone().unwrap());
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY as _, 0);
                Ok(())
            });
            command.stdin(theirs.try_clone().unwrap()).stdout(theirs.try_clone().unwrap()).stderr(theirs);
            (command.env("TERM", "xterm").spawn().unwrap(), ours)
        }
    }

    #[test]
    fn a_terminal_has_editing_history_and_pasting() {
        let folder = taught();
        let (mut child, mut terminal) = on_terminal(folder.command("chat --model taught --temperature 0 --device cpu"));
        // The left arrow; the up arrow twice; and a bracketed paste.
        for (keys, reply) in
            [("ct\x1b[Da\r", " meow"), ("\x1b[A\x1b[A\r", " meow"), ("\x1b[200~two\rlines\x1b[201~\r", " seen")]
        {
            for (keys, awaited) in [(keys, reply), ("/new\r", "\n")] {
                read_until(&mut terminal, "\x1b[?2004h");
                terminal.write_all(keys.as_bytes()).unwrap();
                read_until(&mut terminal, awaited);
            }
        }
        read_until(&mut terminal, "\x1b[?2004h");
        terminal.write_all(b"\x04").unwrap();
        let _ = std::io::copy(&mut terminal, &mut std::io::sink());
        assert!(child.wait().unwrap().success());
    }

    #[test]
    fn ctrl_c_stops_the_reply_and_keeps_the_conversation() {
        let (_folder, command) = endless();
        let (mut child, mut terminal) = on_terminal(command);
        // The first reply fills the context, which the second turn finds if it has kept that.
        for (keys, awaited) in [("é\r", "has no token"), ("a\r", "\n"), ("b\r", "forgets the oldest 2 messages")] {
            read_until(&mut terminal, "\x1b[?2004h");
            terminal.write_all(keys.as_bytes()).unwrap();
            read_until(&mut terminal, awaited);
            if keys != "é\r" {
                terminal.read_exact(&mut [0; 2000]).unwrap();
                terminal.write_all(b"\x03").unwrap();
            }
        }
        read_until(&mut terminal, "\x1b[?2004h");
        terminal.write_all(b"/quit\r").unwrap();
        let _ = std::io::copy(&mut terminal, &mut std::io::sink());
        assert!(child.wait().unwrap().success());
    }
}
