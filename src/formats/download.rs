//! Downloads that retry, resume and are checked before they get their final name.

use crate::error::{IoContext, ensure, error};
use crate::files::{LockFile, folder_of, replace, sync};
use crate::{Error, ErrorKind, Progress, Result};
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use ureq::Proxy;
use ureq::http::{Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

/// Failures in a row, with nothing gained, before giving up.
const ATTEMPTS: u32 = 4;
/// The longest that the hub may ask us to wait.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 10;
const MAX_ANSWER_BYTES: u64 = 64 << 20;

pub(crate) struct Client {
    agent: ureq::Agent,
    /// The one origin that is sent the token.
    origin: Option<String>,
    token: Option<String>,
    /// Once the hub has refused it, it is not sent again.
    is_token_refused: AtomicBool,
    has_been_answered: AtomicBool,
    /// Whether the last request got no answer.
    is_cut_off: AtomicBool,
    progress: Progress,
}

/// What the hub says of an address.
pub(crate) enum Answer {
    File(Description),
    /// The repository and the commit exist, and lack the file.
    NoSuchFile,
    /// A mirror's 404, which does not say what is missing.
    NotFound,
}

pub(crate) struct Description {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Expected<'a> {
    pub size: Option<u64>,
    pub sha256: Option<&'a str>,
}

enum Failure {
    /// Another try may work.
    Passing(Error),
    /// The server says when to try again.
    Busy(Error, Duration),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

/// Where a redirect from `url`, whose origin is `host`, leads. Its location may be relative (RFC 9110, 10.2.2).
fn resolve(url: &str, host: &str, location: &str) -> String {
    let base = match location {
        _ if origin(location).is_some() => "",
        _ if location.starts_with("//") => url.split_inclusive(':').next().unwrap_or_default(),
        _ if location.starts_with('/') => host,
        _ => url.split('?').next().unwrap_or_default().trim_end_matches(|c| c != '/'),
    };
    format!("{base}{location}")
}

fn header<B>(response: &Response<B>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

/// How long a busy server asks us to wait: `RateLimit: "api";r=0;t=55`, or `Retry-After` in seconds or as a date.
fn stated_wait<B>(response: &Response<B>) -> Option<Duration> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429).unwrap_or_default();
    let until_reset = limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
    let retry_after = || {
        let text = header(response, "retry-after")?;
        let date = || chrono::DateTime::parse_from_rfc2822(&text).ok().map(|date| date.to_utc() - chrono::Utc::now());
        text.trim().parse().ok().or_else(|| Some(date()?.num_seconds().max(0) as u64 + 1))
    };
    retry_after().max(until_reset).map(Duration::from_secs)
}

/// As curl and Python choose: the scheme's own variable comes before `ALL_PROXY`. ureq would take that first.
fn proxy_for(uri: &Uri) -> Result<Option<Proxy>> {
    let Some(general) = Proxy::try_from_env().filter(|proxy| !proxy.is_no_proxy(uri)) else { return Ok(None) };
    let name = format!("{}_proxy", uri.scheme_str().unwrap_or_default());
    let own = [name.to_uppercase(), name].into_iter().find_map(|name| {
        let address = std::env::var(&name).ok().filter(|address| !address.is_empty())?;
        Some(Proxy::new(&address).map_err(|cause| error!(Usage, "{name} is not a proxy's address ({cause})")))
    });
    own.unwrap_or(Ok(general)).map(Some)
}

fn check_access<B>(response: &Response<B>, is_token_refused: bool) -> Result<()> {
    let (status, code) = (response.status(), header(response, "x-error-code"));
    ensure!(
        !(is_token_refused && status.is_client_error()),
        Input,
        "the hub refuses your token (401), and has no such public repository: check the name, or renew HF_TOKEN or the token that `hf auth login` stored"
    );
    ensure!(
        code.as_deref() != Some("GatedRepo"),
        Input,
        "it is gated: accept its terms on the hub, and set HF_TOKEN to a token of that account"
    );
    // A missing repository is a 401 without a token, and a 404 with one.
    ensure!(
        !matches!(status.as_u16(), 401 | 403 | 404),
        Input,
        "there is no such folder here, and the hub answers {status}: check the name, or set HF_TOKEN if it is private"
    );
    ensure!(status.is_success() || status.is_redirection(), Io, "the hub answers {status}");
    Ok(())
}

impl Client {
    pub fn new(endpoint: &str, token: Option<&str>, progress: &Progress) -> Self {
        #[allow(deprecated)] // ring lacks post-quantum key exchange, but builds anywhere with a C compiler alone
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("tilegrad/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        let token = token.filter(|token| !token.is_empty()).map(str::to_owned);
        Self {
            agent: config.build().into(),
            origin: origin(endpoint),
            token,
            is_token_refused: false.into(),
            has_been_answered: false.into(),
            is_cut_off: false.into(),
            progress: progress.clone(),
        }
    }

    /// Whether it has tried to reach the server, and never could.
    pub fn has_no_network(&self) -> bool {
        self.is_cut_off.load(Relaxed) && !self.has_been_answered.load(Relaxed)
    }

    fn send(&self, request: Request<()>, host: &str) -> std::result::Result<Response<ureq::Body>, Failure> {
        let proxy = proxy_for(request.uri())?;
        let through =
            proxy.as_ref().map_or(String::new(), |it| format!(" through the proxy {}:{}", it.host(), it.port()));
        let sent = self.agent.run(self.agent.configure_request(request).proxy(proxy).build());
        self.is_cut_off.store(sent.is_err(), Relaxed);
        let response =
            sent.map_err(|cause| Failure::Passing(error!(Offline, "cannot reach {host}{through} ({cause})")))?;
        self.has_been_answered.store(true, Relaxed);
        let status = response.status();
        if !status.is_server_error() && !matches!(status.as_u16(), 408 | 429) {
            return Ok(response);
        }
        Err(match stated_wait(&response) {
            Some(wait) => {
                Failure::Busy(error!(Offline, "{host} answers {status}, and asks to wait {} s", wait.as_secs()), wait)
            }
            None => Failure::Passing(error!(Offline, "{host} answers {status}; try again later")),
        })
    }

    /// Follows redirects until `is_answer` accepts one or there are no more.
    fn request(
        &self,
        method: &str,
        url: &str,
        from_byte: u64,
        is_answer: impl Fn(&Response<ureq::Body>) -> bool,
    ) -> std::result::Result<Response<ureq::Body>, Failure> {
        let (mut url, mut has_dropped_token) = (url.to_owned(), false);
        for _ in 0..MAX_REDIRECTS {
            let host = origin(&url).ok_or_else(|| error!(Usage, "`{url}` is not a web address; check HF_ENDPOINT"))?;
            let mut request = Request::builder().method(method).uri(&url).header("Accept-Encoding", "identity");
            let takes_token = self.origin.as_ref() == Some(&host) && !self.is_token_refused.load(Relaxed);
            let token = self.token.as_ref().filter(|_| takes_token);
            if let Some(token) = token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if from_byte > 0 {
                request = request.header("Range", format!("bytes={from_byte}-"));
            }
            let request =
                request.body(()).map_err(|cause| error!(Usage, "cannot form a request ({cause}); check HF_TOKEN"))?;
            let response = self.send(request, &host)?;
            let status = response.status();
            // A stale token gets this even for what is public.
            if status == 401 && token.is_some() {
                self.is_token_refused.store(true, Relaxed);
                has_dropped_token = true;
                continue;
            }
            if std::mem::take(&mut has_dropped_token) && status != 401 {
                self.progress.notice(
                    "The hub refuses your token, so this goes on without it. Renew HF_TOKEN, or the one that `hf auth login` stored.",
                );
            }
            match header(&response, "location").filter(|_| status.is_redirection() && !is_answer(&response)) {
                Some(location) => url = resolve(&url, &host, &location),
                None => return Ok(response),
            }
        }
        Err(error!(Io, "the server redirects more than {MAX_REDIRECTS} times").into())
    }

    pub fn describe(&self, url: &str) -> Result<Answer> {
        // A large file is a redirect to storage, and only the redirect itself describes it.
        let describes = |response: &Response<_>| header(response, "x-linked-size").is_some();
        let response = self.retry(|| 0, || self.request("HEAD", url, 0, describes))?;
        match (response.status().as_u16(), header(&response, "x-error-code").as_deref()) {
            (404, Some("EntryNotFound")) => return Ok(Answer::NoSuchFile),
            (404, None) => return Ok(Answer::NotFound),
            _ => check_access(&response, self.is_token_refused.load(Relaxed))?,
        }
        let either = |first, second| header(&response, first).or_else(|| header(&response, second));
        Ok(Answer::File(Description {
            commit: header(&response, "x-repo-commit"),
            etag: either("x-linked-etag", "etag")
                .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()),
            size: either("x-linked-size", "content-length").and_then(|size| size.parse().ok()),
        }))
    }

    /// An answer of the hub's API.
    pub fn read_small(&self, url: &str) -> Result<Vec<u8>> {
        self.retry(
            || 0,
            || {
                let mut response = self.request("GET", url, 0, |_| false)?;
                check_access(&response, self.is_token_refused.load(Relaxed))?;
                let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
                body.map_err(|cause| Failure::Passing(error!(Offline, "the answer cannot be read ({cause})")))
            },
        )
    }

    /// Makes `path` the whole, checked file unless it exists. Returns the lock that keeps other processes off it.
    pub fn download(
        &self,
        url: &str,
        path: &Path,
        lock_path: &Path,
        expected: Expected,
        label: &str,
    ) -> Result<LockFile> {
        fs::create_dir_all(folder_of(path)).or_cannot("create", folder_of(path))?;
        let lock = LockFile::open(lock_path)?;
        if matches!(lock.0.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            self.progress.notice("Waiting for another process that is downloading the same file.");
            lock.0.lock().or_cannot("lock", lock_path)?;
        }
        if path.is_file() {
            return Ok(lock);
        }
        let partial = path.with_added_extension("incomplete");
        let received = || fs::metadata(&partial).map_or(0, |file| file.len());
        let result = self.retry(received, || self.continue_download(url, &partial, expected, label));
        self.progress.task(label, 0, 0, true);
        result.map_err(|error| error.within(label))?;
        replace(path, &partial).or_cannot("write", path)?;
        Ok(lock)
    }

    fn continue_download(
        &self,
        url: &str,
        partial: &Path,
        expected: Expected,
        label: &str,
    ) -> std::result::Result<(), Failure> {
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(partial)
            .or_cannot("write", partial)?;
        let mut hash = Sha256::new();
        let mut done = std::io::copy(&mut file, &mut hash).or_cannot("read", partial)?;
        let total = expected.size.unwrap_or(u64::MAX);
        if done < total {
            let response = self.request("GET", url, done, |_| false)?;
            let continues =
                header(&response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {done}-")));
            match response.status().as_u16() {
                206 if continues => {}
                200 => {
                    file.set_len(0).and_then(|()| file.rewind()).or_cannot("write", partial)?;
                    (done, hash) = (0, Sha256::new());
                }
                206 | 416 => return Err(discard(partial, "the server could not continue the download")),
                _ => return Err(error!(Io, "the server answers {}", response.status()).into()),
            }
            let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
            while done <= total {
                self.progress.task(label, done, total, true);
                self.progress.may_go_on()?;
                let count = body
                    .read(&mut buffer)
                    .map_err(|cause| Failure::Passing(error!(Offline, "the connection broke ({cause})")))?;
                if count == 0 {
                    break;
                }
                file.write_all(&buffer[..count]).or_cannot("write", partial)?;
                hash.update(&buffer[..count]);
                done += count as u64;
            }
        }
        if expected.size.is_some_and(|size| done < size) {
            return Err(Failure::Passing(error!(Offline, "the connection closed after {done} of {total} bytes")));
        }
        if done > total || expected.sha256.is_some_and(|expected| format!("{:x}", hash.finalize()) != expected) {
            return Err(discard(partial, "what arrived does not match the file's size or SHA-256"));
        }
        Ok(sync(&file).or_cannot("write", partial)?)
    }

    /// Tries until `attempt` has failed [`ATTEMPTS`] times without `gained` reaching a new high.
    fn retry<T>(&self, gained: impl Fn() -> u64, attempt: impl Fn() -> std::result::Result<T, Failure>) -> Result<T> {
        // With no network, one wait for it is enough.
        let (mut failures, mut best) = (if self.has_no_network() { ATTEMPTS - 1 } else { 0 }, gained());
        loop {
            let (error, wait) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(error)) => (error, Duration::ZERO),
                Err(Failure::Busy(error, wait)) => (error, wait),
            };
            (failures, best) = if gained() > best { (1, gained()) } else { (failures + 1, best) };
            if failures == ATTEMPTS || wait > MAX_WAIT {
                return Err(error);
            }
            if !wait.is_zero() {
                self.progress.notice(&format!("Waiting: {error}."));
            }
            std::thread::sleep(wait + Duration::from_millis(125 << failures));
        }
    }
}

fn discard(partial: &Path, why: &str) -> Failure {
    let _ = fs::remove_file(partial);
    Failure::Passing(Error::new(ErrorKind::Io, why))
}
