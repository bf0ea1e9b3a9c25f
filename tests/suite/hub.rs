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
    folder.write("tokens.bin", token_file(&[1, 2, 3]));
    let mut command = folder.command(&format!("eval --model {model} --data tokens.bin --json --device cpu"));
    Outcome::of(
        command
            .env("HF_HUB_OFFLINE", offline)
            .env("HF_ENDPOINT", &hub.address)
            .env("HF_TOKEN", "secret")
            .env("NO_PROXY", "127.0.0.1"),
    )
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
