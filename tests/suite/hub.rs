//! Downloads, against a server of our own on this machine.

use crate::common::{Folder, Outcome, assert_contains, fixture, test_data, token_file};
use sha2::{Digest, Sha256};
use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Server {
    address: String,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

/// `answer` gets a request's head and how many like it came before, and returns the response's bytes.
fn serve(answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static) -> Server {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
    let requests = server.requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect::<Vec<_>>()
                .join("\n")
                .to_lowercase();
            let mut requests = requests.lock().unwrap();
            let _ = stream.write_all(&answer(
                &head,
                requests.iter().filter(|other| other.lines().next() == head.lines().next()).count(),
            ));
            requests.push(head);
        }
    });
    server
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len())
            .as_bytes(),
        body,
    ]
    .concat()
}

fn weights() -> Vec<u8> {
    std::fs::read(fixture("gpt2/model.safetensors")).unwrap()
}

/// Answers as the hub does: a small file directly, and a large one by a redirect to storage elsewhere.
fn hub(storage: &Server) -> Server {
    let (storage, config) = (storage.address.clone(), std::fs::read(fixture("gpt2/config.json")).unwrap());
    let large = format!("x-linked-etag: \"{:x}\"\r\nx-linked-size: {}\r\n", Sha256::digest(weights()), weights().len());
    serve(move |head, earlier| match head.split(' ').nth(1).unwrap() {
        path if path.starts_with("/team/gated/") => response(403, "x-error-code: GatedRepo\r\n", b""),
        path if path.starts_with("/team/typo/") => response(404, "x-error-code: RepoNotFound\r\n", b""),
        path if path.starts_with("/team/renamed/") => {
            response(307, &format!("location: {}\r\n", path.replace("renamed", "model")), b"")
        }
        path if !path.starts_with("/team/model/") => response(401, "", b""),
        path if path.ends_with("/config.json") && earlier == 0 => response(503, "", b""),
        path if path.ends_with("/config.json") => {
            response(200, &format!("x-repo-commit: {COMMIT}\r\netag: W/\"abc\"\r\n"), &config)
        }
        path if path.ends_with("/model.safetensors") => {
            response(302, &format!("x-repo-commit: {COMMIT}\r\n{large}location: {storage}/blob\r\n"), b"")
        }
        _ => response(404, "x-error-code: EntryNotFound\r\n", b""),
    })
}

fn evaluate(folder: &Folder, hub: &Server, model: &str, offline: &str) -> Outcome {
    Outcome::of(&mut evaluation(folder, &hub.address, model, offline))
}

fn evaluation(folder: &Folder, endpoint: &str, model: &str, offline: &str) -> std::process::Command {
    folder.write("tokens.bin", token_file(&[1, 2, 3]));
    let mut command = folder.command(&format!("eval --model {model} --data tokens.bin --json --device cpu"));
    command
        .env("HF_HUB_OFFLINE", offline)
        .env("HF_ENDPOINT", endpoint)
        .env("HF_TOKEN", "secret")
        .env("NO_PROXY", "127.0.0.1");
    command
}

/// Serves a folder's files at one `revision`, and `COMMIT`, unless `first` has an answer.
fn plain_hub(
    files: std::path::PathBuf,
    revision: &'static str,
    first: impl Fn(&str, usize) -> Option<Vec<u8>> + Send + 'static,
) -> Server {
    serve(move |head, earlier| {
        let (_, path) = head.split(' ').nth(1).unwrap().split_once("/resolve/").unwrap();
        let (asked, name) = path.split_once('/').unwrap();
        first(head, earlier).unwrap_or_else(|| match std::fs::read(files.join(name)) {
            _ if asked != revision && asked != COMMIT => response(404, "x-error-code: RevisionNotFound\r\n", b""),
            Ok(bytes) => {
                response(200, &format!("x-repo-commit: {COMMIT}\r\netag: {:x}\r\n", Sha256::digest(&bytes)), &bytes)
            }
            Err(_) => response(404, "x-error-code: EntryNotFound\r\n", b""),
        })
    })
}

#[test]
fn a_template_that_the_hub_fails_to_give_is_not_taken_for_none() {
    let model = crate::common::chat_model();
    let is_template = |head: &str| head.contains("chat_template.jinja");
    for failure in [response(429, "", b""), Vec::new()] {
        let hub = plain_hub(model.path("model"), "main", move |head, _| is_template(head).then(|| failure.clone()));
        let folder = Folder::new();
        evaluate(&folder, &hub, "team/model", "0").fails(1, &["chat_template.jinja"]);
    }
    // With no network at all, what another program has cached still loads.
    let (hub, folder) = (plain_hub(model.path("model"), "main", |_, _| None), Folder::new());
    evaluate(&folder, &hub, "team/model", "0").succeeds();
    std::fs::remove_dir_all(folder.path(".hf/hub/models--team--model/.no_exist")).unwrap();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let cut_off = Outcome::of(&mut evaluation(&folder, &format!("http://{closed}"), "team/model", "0")).succeeds();
    assert_contains(&cut_off.stderr, &["Going on without", "tool_use.jinja"]);
}

#[test]
fn a_stale_token_is_dropped_and_named() {
    let refuses =
        |head: &str, _| (head.contains("authorization") || head.contains("/private/")).then(|| response(401, "", b""));
    let (hub, folder) = (plain_hub(fixture("gpt2"), "main", refuses), Folder::new());
    assert_eq!(evaluate(&folder, &hub, "team/model", "0").succeeds().stderr.matches("refuses your token").count(), 1);
    evaluate(&folder, &hub, "team/private", "0").fails(1, &["refuses your token", "HF_TOKEN"]);
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    for (header, waits) in
        [("ratelimit: \"api\";r=0;t=2", true), ("retry-after: 2", true), ("retry-after: 9999", false)]
    {
        let first_asked = std::sync::OnceLock::new();
        let hub = plain_hub(fixture("gpt2"), "main", move |_, _| {
            let is_limited = first_asked.get_or_init(std::time::Instant::now).elapsed().as_secs() < 2;
            is_limited.then(|| response(429, &format!("{header}\r\n"), b""))
        });
        let outcome = evaluate(&Folder::new(), &hub, "team/model", "0");
        assert_eq!(outcome.code == Some(0), waits, "{}", outcome.stderr);
        assert_contains(&outcome.stderr, &["429", "asks to wait"]);
    }
}

#[test]
fn an_adapter_gets_the_revision_of_its_base_that_it_names() {
    let expected = evaluate(&Folder::new(), &plain_hub(fixture("gpt2"), "main", |_, _| None), "team/model", "0").json();
    for (revision, served) in [("v1.0", "v1.0"), ("refs/pr/3", "refs%2fpr%2f3"), (COMMIT, COMMIT)] {
        let (hub, folder) = (plain_hub(fixture("gpt2"), served, |_, _| None), Folder::new());
        folder.copy_fixture("gpt2-lora", "adapter");
        let name = |revision: Option<&str>| {
            folder.edit_json("adapter/adapter_config.json", |config| {
                (config["base_model_name_or_path"], config["revision"]) = ("team/model".into(), revision.into());
            });
        };
        name(None);
        evaluate(&folder, &hub, "adapter", "0").fails(1, &["404"]);
        name(Some(revision));
        assert_ne!(evaluate(&folder, &hub, "adapter", "0").json(), expected);
        // An export names it too, and the cache has it under that name.
        folder.run("export --model adapter --format peft --out again").succeeds();
        evaluate(&folder, &hub, "again", "1").succeeds();
    }
}

/// A SOCKS5 proxy that takes every connection to `hub`, whatever was asked for.
fn socks_proxy(hub: &Server) -> std::net::SocketAddr {
    use std::io::Read;
    let (listener, hub) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), hub.address.replace("http://", ""));
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let take = |count: u8| {
                let mut bytes = vec![0; count.into()];
                (&client).read_exact(&mut bytes).map(|()| bytes).unwrap()
            };
            take(take(2)[1]);
            (&client).write_all(&[5, 0]).unwrap();
            take(2 + if take(4)[3] == 1 { 4 } else { take(1)[0] });
            (&client).write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            let server = std::net::TcpStream::connect(&hub).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &client, &mut &server));
                let _ = std::io::copy(&mut &server, &mut &client).and(client.shutdown(std::net::Shutdown::Both));
            });
        }
    });
    address
}

#[test]
fn a_socks_proxy_is_used_and_the_schemes_own_comes_first() {
    let hub = plain_hub(fixture("gpt2"), "main", |_, _| None);
    // Only the proxy leads to the hub: asked directly, this refuses everything.
    let (proxy, wall) = (socks_proxy(&hub), serve(|_, _| response(403, "", b"")));
    let cases = [
        vec![("ALL_PROXY", format!("socks5://{proxy}"))],
        vec![("ALL_PROXY", format!("socks5h://{proxy}"))],
        vec![("ALL_PROXY", wall.address.clone()), ("HTTP_PROXY", format!("socks5://{proxy}"))],
    ];
    for variables in cases {
        let folder = Folder::new();
        let mut command = evaluation(&folder, &wall.address, "team/model", "0");
        for name in ["no_proxy", "all_proxy", "http_proxy", "https_proxy"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        Outcome::of(command.envs(variables)).succeeds();
    }
}

#[test]
fn a_broken_download_continues_into_the_standard_cache() {
    let storage = serve(|head, _| match head.split_once("range: bytes=") {
        None => response(200, "", &weights())[..50_000].to_vec(),
        Some((_, range)) => {
            let from: usize = range.split('-').next().unwrap().parse().unwrap();
            response(
                206,
                &format!("content-range: bytes {from}-{}/{}\r\n", weights().len() - 1, weights().len()),
                &weights()[from..],
            )
        }
    });
    let (hub, folder) = (hub(&storage), Folder::new());
    evaluate(&folder, &hub, "team/model", "1").fails(1, &["HF_HUB_OFFLINE"]);
    assert!(hub.requests.lock().unwrap().is_empty());
    let online = evaluate(&folder, &hub, "team/model", "0").json();
    assert_eq!(folder.read(".hf/hub/models--team--model/refs/main"), COMMIT.as_bytes());
    assert!(folder.read(&format!(".hf/hub/models--team--model/snapshots/{COMMIT}/model.safetensors")) == weights());
    assert!(hub.requests.lock().unwrap().drain(..).all(|head| head.contains("authorization: bearer secret")));
    assert!(
        storage.requests.lock().unwrap().iter().all(|head| !head.contains("secret")),
        "the token stays with the hub"
    );
    assert_eq!(evaluate(&folder, &hub, "team/model", "1").json(), online);
    assert!(hub.requests.lock().unwrap().is_empty());
}

#[test]
fn the_hubs_redirects_are_followed_and_its_refusals_told_apart() {
    let storage = serve(|head, _| match head.split(' ').nth(1).unwrap() {
        "/blob" => response(302, "location: moved\r\n", b""),
        _ => response(200, "", &weights()),
    });
    let (hub, folder) = (hub(&storage), Folder::new());
    evaluate(&folder, &hub, "team/renamed", "0").succeeds();
    let asks_main_for_more = |head: &String| head.contains("/main/") && !head.contains("config.json");
    assert!(!hub.requests.lock().unwrap().iter().any(asks_main_for_more), "every file comes from one commit");
    evaluate(&folder, &hub, "team/private", "0").fails(1, &["401", "HF_TOKEN"]);
    evaluate(&folder, &hub, "team/typo", "0").fails(1, &["404", "check the name"]);
    evaluate(&folder, &hub, "team/gated", "0").fails(1, &["accept its terms"]);
}

#[test]
fn a_corrupt_download_is_never_kept() {
    let storage = serve(|_, _| response(200, "", &[&weights()[1..], &[0]].concat()));
    let (hub, folder) = (hub(&storage), Folder::new());
    evaluate(&folder, &hub, "team/model", "0").fails(1, &["SHA-256"]);
    assert_eq!(
        std::fs::read_dir(folder.path(".hf/hub/models--team--model/blobs")).unwrap().count(),
        1,
        "only config.json"
    );
}

fn fetch_shakespeare(text: Vec<u8>) -> Outcome {
    let (server, folder) = (serve(move |_, _| response(200, "", &text)), Folder::new());
    let mut command = folder.command("tokenize --model tiny --data tinyshakespeare --out tokens.bin --json");
    Outcome::of(
        command
            .env("HF_HUB_OFFLINE", "0")
            .env("TILEGRAD_TINYSHAKESPEARE_URL", &server.address)
            .env("NO_PROXY", "127.0.0.1"),
    )
}

#[test]
fn other_text_is_not_taken_for_tiny_shakespeare() {
    assert_contains(&fetch_shakespeare(vec![b'x'; 1_115_394]).fails(1, &[]).stderr, &["SHA-256"]);
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn tiny_shakespeare_passes_its_hash() {
    assert_eq!(
        fetch_shakespeare(std::fs::read(test_data("text/tinyshakespeare.txt")).unwrap()).json()["tokens"],
        1_115_394
    );
}

/// A dataset with a subset in `main/` and another beside it, and the same rows again in another container.
fn dataset_hub() -> Server {
    let rows = |count: usize| "{\"question\": \"q\", \"answer\": \"a\"}\n".repeat(count);
    let files = [
        ("README.md", "About".to_owned()),
        ("../escape/train.jsonl", rows(1)),
        ("main/train 1.jsonl", rows(2)),
        ("main/train-2.jsonl", rows(3)),
        ("main/train.csv", "never".to_owned()),
        ("main/validation.jsonl", rows(4)),
        ("main/test.csv", format!("question,answer\n{}", "q,a\n".repeat(6))),
        ("main/stats.json", "never".to_owned()),
        ("requirements.txt", "never".to_owned()),
        ("other/train.jsonl", rows(10)),
    ];
    let siblings: Vec<_> = files.iter().map(|(name, _)| serde_json::json!({ "rfilename": name })).collect();
    serve(move |head, _| {
        let path = head.split(' ').nth(1).unwrap().replace("%20", " ");
        let file = files.iter().find(|(name, _)| path == format!("/datasets/team/set/resolve/{COMMIT}/{name}"));
        match file {
            _ if path == "/api/datasets/team/set" => {
                response(200, "", serde_json::json!({ "sha": COMMIT, "siblings": siblings }).to_string().as_bytes())
            }
            Some((_, text)) => response(
                200,
                &format!("x-repo-commit: {COMMIT}\r\netag: \"{:x}\"\r\n", Sha256::digest(text)),
                text.as_bytes(),
            ),
            None => response(401, "", b""),
        }
    })
}

#[test]
fn a_dataset_is_fetched_split_by_split_and_then_works_offline() {
    let (hub, folder) = (dataset_hub(), Folder::new());
    let run = |arguments: &str, offline| {
        let mut command = folder.command(&format!("{arguments} --json"));
        Outcome::of(
            command.env("HF_HUB_OFFLINE", offline).env("HF_ENDPOINT", &hub.address).env("NO_PROXY", "127.0.0.1"),
        )
    };
    let train = "train --model tiny --data hf:team/set --steps 1 --sample-every 0 --device cpu --out run";
    run(train, "1").fails(1, &["HF_HUB_OFFLINE"]);
    let trained = run(train, "0").succeeds();
    assert_eq!((trained.series("plan", "examples"), trained.series("eval", "tokens")), (vec![5.0], vec![12.0, 12.0]));
    assert!(!hub.requests.lock().unwrap().iter().any(|head| head.contains("test.csv")));
    assert!(folder.path(&format!(".hf/hub/datasets--team--set/snapshots/{COMMIT}/main/train 1.jsonl")).is_file());
    run("train --resume run --steps 2 --device cpu", "1").succeeds();

    assert_eq!(run("eval --model run --data hf:team/set --device cpu", "0").json()["tokens"], 6 * 3);
    assert_eq!(run("data --model tiny --data hf:team/set/other", "0").json()["rows"], 10);
    assert_eq!(run("data --model tiny --data hf:team/set/main/test.csv", "1").json()["rows"], 6);
    assert_eq!(run("data --model tiny --data hf:team/set/*/train-*", "0").json()["rows"], 3);
    run("data --model tiny --data hf:team/set/typo", "0")
        .fails(1, &["no Parquet, JSON, CSV or text files", "other/train.jsonl"]);
    run("data --model tiny --data hf:team/typo", "0").fails(1, &["team/typo", "check the name"]);
    std::fs::remove_dir_all(folder.path(".hf/hub/datasets--team--set/.tilegrad")).unwrap();
    assert_contains(&run("train --resume run --steps 3 --device cpu", "1").succeeds().stderr, &["that the cache has"]);
    run("data --model tiny --data hf:set", "0").fails(2, &["hf:OWNER/NAME"]);
}
