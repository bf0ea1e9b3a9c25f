//! The files that a request names. A desktop has them on its disk or gets them from the hub; a browser must have them
//! brought into memory first.

use super::{Browser, Engine};
use crate::app::protocol::Role;
use crate::app::{Report, Setup};
use crate::error::{ensure, error};
use crate::files::{Shelf, small_text};
use crate::formats::gguf::GgufFile;
use crate::formats::hub::repository_id;
use crate::model::load::{FoundModel, SMALL_FILES, WEIGHTS, holds_model, is_preset, shards_in};
use crate::train::Request;
use crate::{ModelOptions, Result};
use indicatif::HumanBytes;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// Of what a page is given at once: half of its memory.
const MAX_GIVEN_BYTES: u64 = (2 << 30) - 1;

/// In a browser. A run has a copy of its own, so nothing that is opened later can take its files from it.
#[derive(Default)]
pub(super) struct Shelves {
    given: BTreeMap<Role, Shelf>,
    /// The repository that was last asked for, and as much of it as has been fetched.
    hub: (String, Shelf),
}

impl Shelves {
    pub fn of_test(&self) -> Shelf {
        self.given.get(&Role::Test).cloned().unwrap_or_default()
    }

    /// Takes those of a stored run's files that its `request` names.
    pub fn replace(&mut self, files: &Shelf, request: &Request) {
        let named = |names: Vec<String>| {
            let is_named = |path: &str| names.iter().any(|name| Path::new(path).starts_with(name));
            Shelf(
                files
                    .0
                    .iter()
                    .filter(|(path, _)| is_named(path))
                    .map(|(path, bytes)| (path.clone(), bytes.clone()))
                    .collect(),
            )
        };
        let texts = |paths: &[std::path::PathBuf]| paths.iter().map(|path| path.display().to_string()).collect();
        self.given.extend([
            (Role::Data, named(texts(&request.data))),
            (Role::Validation, named(texts(&request.val_data))),
            (Role::Model, named(vec![request.model.clone()])),
        ]);
    }

    fn of(&self, roles: &[Role]) -> Shelf {
        Shelf(roles.iter().filter_map(|role| self.given.get(role)).flat_map(|shelf| shelf.0.clone()).collect())
    }
}

pub(super) fn bytes_on(shelf: &Shelf) -> u64 {
    shelf.0.values().map(|bytes| bytes.len() as u64).sum()
}

pub(super) fn has(shelf: &Shelf, name: &str) -> bool {
    shelf.0.contains_key(name) || shelf.within(name).next().is_some()
}

fn is_named_as_model(path: &str) -> bool {
    let extension = Path::new(path).extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("safetensors") || extension.eq_ignore_ascii_case("gguf")
}

impl Engine {
    /// A model that cannot be read is refused, and the one before it stays. Data is judged by its preview.
    pub(super) async fn add(&mut self, role: Role, mut names: Vec<String>) -> Result<()> {
        let Some(first) = names.first().cloned() else { return Ok(()) };
        let (role, shelf) = match self.browser.clone() {
            Some(browser) => read_given(&browser, role, &first).await?,
            None if role != Role::Dropped => (role, Shelf::default()),
            None => {
                let model = names.iter().find(|name| is_named_as_model(name) || holds_model(name)).cloned();
                names = model.clone().map_or(names, |model| vec![model]);
                (if model.is_some() { Role::Model } else { Role::Data }, Shelf::default())
            }
        };
        if role == Role::Model {
            FoundModel::find(
                &names[0],
                &ModelOptions { shelf: shelf.clone(), progress: self.progress(), ..Default::default() },
            )?;
            (self.shelves.hub, self.loaded, self.conversation) = Default::default();
        }
        self.shelves.given.insert(role, shelf);
        self.studied.forget_files();
        (self.report)(Report::Added { role, names });
        Ok(())
    }

    /// With the files that it names, but for the weights of a model on the hub.
    pub(super) async fn request_of(&mut self, setup: &Setup) -> Result<Request> {
        self.want_device_of(setup)?;
        let mut request = setup.request()?;
        request.data_options.shelf = self.shelves.of(&[Role::Validation, Role::Data]);
        request.model_options.shelf = self.shelves.of(&[Role::Model]);
        self.fetch_for(&mut request, false).await.map(|()| request)
    }

    /// In a browser: adds what the request needs of the hub to its shelf.
    pub(super) async fn fetch_for(&mut self, request: &mut Request, with_weights: bool) -> Result<()> {
        let Some(browser) = self.browser.clone() else { return Ok(()) };
        let shelf = &mut request.model_options.shelf;
        let has_tokens = request.data_options.shelf.0.keys().any(|path| path.ends_with(".bin"));
        let (name, with_weights) = match request.model.as_str() {
            name if !is_preset(name) => (name, with_weights),
            name if name == "d12" || has_tokens || request.tokenizer.as_deref() == Some("gpt2") => ("gpt2", false),
            _ => return Ok(()),
        };
        let is_given = has(shelf, name) && repository_id(name).is_none();
        let Some(id) = repository_id(name) else {
            ensure!(is_given, Input, "{name} is not in this page, and is no hub id such as owner/name; open it again");
            return Ok(());
        };
        if self.shelves.hub.0 != id {
            let mut files = Shelf::default();
            for (index, file) in SMALL_FILES.iter().enumerate() {
                let is_there = fetch(&browser, &mut files, id, file).await?;
                ensure!(
                    is_there || index > 1,
                    Input,
                    "the hub has no {file} for {id}, or no such model, or keeps it behind a login"
                );
            }
            self.shelves.hub = (id.to_owned(), files);
        }
        let mut files = self.shelves.hub.1.clone();
        if with_weights {
            let fetched = fetch_weights(&browser, &mut files, id).await;
            let options = ModelOptions { shelf: files.clone(), ..ModelOptions::default() };
            // The browser's cache must not keep what was spoilt on its way.
            if let Err(error) = fetched.map(|()| FoundModel::find(id, &options))? {
                self.shelves.hub = Default::default();
                return browser.ask::<()>("forgetModel", json!({ "id": id }), &[]).await.and(Err(error));
            }
            self.shelves.hub.1 = files.clone();
        }
        shelf.0.extend(files.0);
        Ok(())
    }
}

/// Says whether the hub has the file.
async fn fetch(browser: &Browser, shelf: &mut Shelf, id: &str, file: &str) -> Result<bool> {
    let path = format!("{id}/{file}");
    if !shelf.0.contains_key(&path) {
        let answer = browser.ask::<()>("hubFile", json!({ "id": id, "file": file }), &[]).await;
        let (_, mut found) = answer.map_err(|error| error.within(format_args!("cannot download {path}")))?;
        shelf.0.extend(found.pop().map(|bytes| (path.clone(), Arc::new(bytes))));
    }
    Ok(shelf.0.contains_key(&path))
}

async fn fetch_weights(browser: &Browser, shelf: &mut Shelf, id: &str) -> Result<()> {
    let ([whole, index], missing) = (WEIGHTS, |file: &str| error!(Input, "the hub has no {file} for {id}"));
    if fetch(browser, shelf, id, whole).await? {
        return Ok(());
    }
    fetch(browser, shelf, id, index).await?.then_some(()).ok_or_else(|| missing(whole))?;
    let text = small_text(Path::new(index), &shelf.0[&format!("{id}/{index}")])?;
    for shard in shards_in(Path::new(index), &text)? {
        fetch(browser, shelf, id, &shard).await?.then_some(()).ok_or_else(|| missing(&shard))?;
    }
    Ok(())
}

/// The file or the folder that the page was given under this `name`, and what it is for.
async fn read_given(browser: &Browser, role: Role, name: &str) -> Result<(Role, Shelf)> {
    let (mut listing, _) = browser.ask::<Vec<(String, u64)>>("listGiven", json!({ "name": name }), &[]).await?;
    ensure!(!listing.is_empty(), Input, "{name} is empty");
    let is_model =
        role == Role::Model || (role == Role::Dropped && listing.iter().any(|(path, _)| is_named_as_model(path)));
    // A model's folder may also have its weights in other formats.
    let is_sharded = listing.iter().any(|(path, _)| *path == format!("{name}/{}", WEIGHTS[1]));
    let is_shard = |file: &str| is_sharded && file.ends_with(".safetensors") && !file.contains('/');
    let is_needed = |file: &str| SMALL_FILES.contains(&file) || WEIGHTS.contains(&file) || is_shard(file);
    listing.retain(|(path, _)| !is_model || path.strip_prefix(&format!("{name}/")).is_none_or(is_needed));
    ensure!(
        !listing.is_empty(),
        Input,
        "{name} has no config.json and no model.safetensors; for a GGUF model, choose the file itself"
    );
    let bytes = listing.iter().map(|(_, bytes)| bytes).sum();
    ensure!(
        bytes <= MAX_GIVEN_BYTES,
        Memory,
        "{name} has {}, and a page takes at most {}; the desktop program has no such limit",
        HumanBytes(bytes),
        HumanBytes(MAX_GIVEN_BYTES)
    );
    let mut shelf = Shelf::default();
    for (path, _) in listing {
        let answer = browser.ask::<()>("readGiven", json!({ "name": name, "path": path }), &[]).await;
        let (_, mut contents) = answer.map_err(|error| error.within(format_args!("cannot read {path}")))?;
        shelf.0.insert(path, Arc::new(contents.pop().unwrap_or_default()));
    }
    Ok(match role {
        Role::Dropped if is_model || shelf.0.get(name).is_some_and(|bytes| GgufFile::starts(bytes)) => {
            (Role::Model, shelf)
        }
        Role::Dropped => (Role::Data, shelf),
        _ => (role, shelf),
    })
}
