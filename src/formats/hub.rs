//! The Hugging Face hub, and the cache that every tool shares for it.

use crate::error::{ensure, error};
use crate::files::{path_variable, read_json, user_cache};
use crate::{Progress, Result};
use std::path::PathBuf;

/// A model's or a dataset's repository, at one revision.
pub(crate) struct Repository {
    id: String,
    is_dataset: bool,
    /// A branch, a tag or a commit.
    revision: String,
    #[cfg(feature = "hub")]
    client: std::sync::OnceLock<super::download::Client>,
    /// The root of the cache.
    cache: PathBuf,
    progress: Progress,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn switched_on(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

fn hf_home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// Whether `text` can be one part of a path or an address, with no way out of it.
pub(crate) fn is_plain_name(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=128).contains(&text.len()) && text.chars().all(plain) && !text.starts_with('.')
}

/// The repository that `name` stands for, if it has the form of one.
pub(crate) fn repository_id(name: &str) -> Option<&str> {
    match name {
        "gpt2" => Some("openai-community/gpt2"),
        "gpt2-medium" => Some("openai-community/gpt2-medium"),
        "gpt2-large" => Some("openai-community/gpt2-large"),
        "gpt2-xl" => Some("openai-community/gpt2-xl"),
        "distilgpt2" => Some("distilbert/distilgpt2"),
        _ => name.split_once('/').filter(|(owner, model)| is_plain_name(owner) && is_plain_name(model)).map(|_| name),
    }
}

/// Fails if downloads are switched off or not built in.
pub(crate) fn ensure_online(what: &str) -> Result<()> {
    ensure!(
        cfg!(feature = "hub"),
        Offline,
        "{what} is not in the cache, and this build cannot download (feature `hub`)"
    );
    ensure!(
        !switched_on("HF_HUB_OFFLINE"),
        Offline,
        "{what} is not in the cache, and HF_HUB_OFFLINE forbids downloading it"
    );
    Ok(())
}

impl Repository {
    pub fn new(id: &str, progress: &Progress) -> Result<Self> {
        let cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| Some(hf_home()?.join("hub")));
        let cache = cache.ok_or_else(|| error!(Io, "there is no home folder for the model cache; set HF_HOME"))?;
        Ok(Self {
            id: id.to_owned(),
            is_dataset: false,
            revision: "main".to_owned(),
            #[cfg(feature = "hub")]
            client: Default::default(),
            cache,
            progress: progress.clone(),
        })
    }

    /// At `revision`, if that is given, instead of `main`.
    pub fn at(self, revision: Option<&str>) -> Result<Self> {
        let Some(revision) = revision else { return Ok(self) };
        ensure!(revision.split('/').all(is_plain_name), Input, "`{revision}` is not a branch, a tag or a commit");
        Ok(Self { revision: revision.to_owned(), ..self })
    }

    pub fn of_dataset(id: &str, progress: &Progress) -> Result<Self> {
        Ok(Self { is_dataset: true, ..Self::new(id, progress)? })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    fn folder_name(&self) -> String {
        format!("{}--{}", if self.is_dataset { "datasets" } else { "models" }, self.id.replace('/', "--"))
    }

    fn folder(&self) -> PathBuf {
        self.cache.join(self.folder_name())
    }

    fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.chars().all(|c| c.is_ascii_hexdigit())
    }

    fn reference(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    /// The commit that the cache holds for the revision. All files come from that one, so they match one another.
    fn commit(&self) -> Option<String> {
        if self.is_pinned() {
            return Some(self.revision.clone());
        }
        let commit = std::fs::read_to_string(self.reference()).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_plain_name(commit))
    }

    fn snapshot(&self) -> Option<PathBuf> {
        Some(self.folder().join("snapshots").join(self.commit()?))
    }

    fn absence_mark(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder().join(".no_exist").join(self.commit()?).join(name))
    }

    /// The hub's layout has no place for a commit's list of files, and a snapshot may lack some.
    fn listing(&self, commit: &str) -> PathBuf {
        self.folder().join(".tilegrad").join(format!("{commit}.json"))
    }

    /// The paths of a dataset's files, in order and without hidden ones. A cached list costs no request.
    pub fn files(&self) -> Result<Vec<String>> {
        let listed = self.commit().and_then(|commit| read_json::<Vec<String>>(&self.listing(&commit)).ok());
        let online = ensure_online(&format!("the dataset {}", self.id));
        let mut paths = match (listed, online) {
            (Some(paths), _) => paths,
            (None, Err(offline)) => self.cached_files().ok_or(offline)?,
            (None, Ok(())) => self
                .fetch_listing()
                .map_err(|error| error.within(format_args!("cannot list the dataset {}", self.id)))?,
        };
        // A path becomes one in the cache, and must have no way out of it.
        paths.retain(|path| {
            path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.contains(['\\', ':']))
        });
        paths.sort();
        Ok(paths)
    }

    /// What another program has put in the cache, if anything.
    fn cached_files(&self) -> Option<Vec<String>> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.is_dir())?;
        self.progress.notice(&format!("Offline, so only those files of {} that the cache has are known.", self.id));
        let files = walkdir::WalkDir::new(&snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
        files.map(|file| Some(file.path().strip_prefix(&snapshot).ok()?.to_str()?.replace('\\', "/"))).collect()
    }

    #[cfg(not(feature = "hub"))]
    fn fetch_listing(&self) -> Result<Vec<String>> {
        unreachable!("a build that cannot download is never online")
    }

    /// A file that a model can do without. Another program may have filled the cache and left it out, so with no
    /// network it counts as missing. A hub that is there and fails to give it is an error.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        self.first_of(&[name]).or_else(|error| match error.kind() {
            crate::ErrorKind::Offline if ensure_online(name).is_err() => Ok(None),
            #[cfg(feature = "hub")]
            crate::ErrorKind::Offline if self.connect().1.has_no_network() => {
                self.progress.notice(&format!("Going on without any {name}, which the cache lacks: {error}."));
                Ok(None)
            }
            crate::ErrorKind::Offline => {
                Err(error!(Offline, "{name}: {error}; to go on with what the cache has, set HF_HUB_OFFLINE=1"))
            }
            _ => Err(error.within(name)),
        })
    }

    /// The first of `names` that the cache has or, failing that, the hub. A cached file costs no request.
    pub fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let cached = self
            .snapshot()
            .and_then(|snapshot| names.iter().map(|name| snapshot.join(name)).find(|path| path.is_file()));
        if cached.is_some() {
            return Ok(cached);
        }
        // The hub's own client keeps the same marks for files that a commit lacks.
        if names.iter().all(|name| self.absence_mark(name).is_some_and(|mark| mark.exists())) {
            return Ok(None);
        }
        ensure_online(&format!("{} of {}", names[0], self.id))?;
        #[cfg(feature = "hub")]
        for name in names {
            if let Some(path) = self.fetch(name)? {
                return Ok(Some(path));
            }
            // In a cache that is read-only, the next run merely asks again.
            let _ = self.absence_mark(name).map(|mark| crate::files::write_whole(&mark, b""));
        }
        Ok(None)
    }
}

#[cfg(feature = "hub")]
impl Repository {
    /// The hub's address, and a client with the user's token for it.
    fn connect(&self) -> (String, &super::download::Client) {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let stored_token =
            || std::fs::read_to_string(path_variable("HF_TOKEN_PATH").or_else(|| Some(hf_home()?.join("token")))?).ok();
        let token =
            variable("HF_TOKEN").or_else(stored_token).filter(|_| !switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let client = || super::download::Client::new(&endpoint, token.as_deref().map(str::trim), &self.progress);
        (endpoint.trim_end_matches('/').to_owned(), self.client.get_or_init(client))
    }

    /// The cache then holds the listed commit for `main`, so that every file comes from that one.
    fn fetch_listing(&self) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Info {
            sha: Option<String>,
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let (endpoint, client) = self.connect();
        let text = client.read_small(&format!("{endpoint}/api/datasets/{}", self.id))?;
        let Info { sha, siblings } = serde_json::from_slice(&text).map_err(|cause| {
            error!(Io, "{endpoint} gave no list of files ({cause}); is HF_ENDPOINT a Hugging Face hub?")
        })?;
        let paths: Vec<_> = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        if let Some(commit) = sha.filter(|commit| is_plain_name(commit)) {
            crate::files::write_json(&self.listing(&commit), &paths)?;
            crate::files::write_whole(&self.reference(), commit.as_bytes())?;
        }
        Ok(paths)
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        use super::download::{Answer, Expected};
        use crate::error::IoContext;
        use std::fs;

        const ESCAPED: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
        let ((endpoint, client), revision) = (self.connect(), self.commit().unwrap_or_else(|| self.revision.clone()));
        let (kind, path) =
            (if self.is_dataset { "datasets/" } else { "" }, percent_encoding::utf8_percent_encode(name, ESCAPED));
        let url =
            |revision: &str| format!("{endpoint}/{kind}{}/resolve/{}/{path}", self.id, revision.replace('/', "%2F"));

        // A mirror may serve branches alone, so a commit that it does not know is asked for by its branch.
        let branch = if self.is_pinned() { "main" } else { &self.revision };
        let (mut address, mut found) = (url(&revision), client.describe(&url(&revision)));
        if revision != branch
            && !matches!(found, Ok(Answer::File(_) | Answer::NoSuchFile))
            && !found.as_ref().is_err_and(|e| e.kind() == crate::ErrorKind::Offline)
        {
            (address, found) = (url(branch), client.describe(&url(branch)));
        }
        let Answer::File(file) = found.map_err(|error| error.within(format_args!("cannot download {}", self.id)))?
        else {
            return Ok(None);
        };
        let (Some(commit), Some(etag)) =
            (file.commit.filter(|c| is_plain_name(c)), file.etag.filter(|e| is_plain_name(e)))
        else {
            return Err(error!(
                Io,
                "{endpoint} did not name the commit and ETag of {name}; is HF_ENDPOINT a Hugging Face hub?"
            ));
        };
        ensure!(
            !self.is_pinned() || commit == revision,
            Input,
            "{endpoint} does not have revision {revision} of {}",
            self.id
        );

        let (blob, link) =
            (self.folder().join("blobs").join(&etag), self.folder().join("snapshots").join(&commit).join(name));
        let lock = self.cache.join(".locks").join(self.folder_name()).join(format!("{etag}.lock"));
        // The ETag of a large file is its SHA-256.
        let expected = Expected { size: file.size, sha256: (etag.len() == 64).then_some(etag.as_str()) };
        let _lock = client.download(&address, &blob, &lock, expected, &format!("Downloading {name}"))?;
        if !link.is_file() {
            link.parent().map_or(Ok(()), fs::create_dir_all).or_cannot("create", &link)?;
            let _ = fs::remove_file(&link); // a link whose blob was deleted
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink(
                format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count())),
                &link,
            );
            #[cfg(not(unix))]
            let linked = fs::hard_link(&blob, &link);
            linked.or_else(|_| fs::rename(&blob, &link)).or_cannot("write", &link)?;
        }
        if commit != revision {
            crate::files::write_whole(&self.reference(), commit.as_bytes())?;
        }
        Ok(Some(link))
    }
}
