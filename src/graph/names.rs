//! What the name of a column in an edge list says of it.

/// Of the source, then of the target.
const ENDS: [&[&str]; 2] = [&["source", "src", "from"], &["target", "tgt", "destination", "dest", "dst", "to"]];
/// What may stand beside such a word and add nothing, in the order in which it would.
const FILLERS: [&str; 11] = ["nodes", "node", "vertex", "user", "addr", "index", "ids", "id", "no", "nr", "s"];
/// Words of columns that measure an edge, even beside `from` or `to`.
const MEASURES: [&str; 21] = [
    "weight",
    "weights",
    "w",
    "cost",
    "length",
    "distance",
    "capacity",
    "value",
    "count",
    "total",
    "amount",
    "score",
    "rating",
    "sign",
    "time",
    "timestamp",
    "ts",
    "date",
    "year",
    "lat",
    "lon",
];
/// Words of columns that describe one, unless they name an end too.
const LABELS: [&str; 9] = ["type", "kind", "label", "name", "key", "color", "colour", "edge", "data"];
/// What may number the rows, but may be an end as well.
const INDICES: [&str; 9] = ["id", "index", "idx", "row", "rowid", "rowname", "rownames", "no", "nr"];
/// The last words of names that go together.
const PAIRS: [[&str; 2]; 5] = [["u", "v"], ["i", "j"], ["row", "col"], ["start", "end"], ["parent", "child"]];
const PAIRED_ENDINGS: [[&str; 2]; 4] = [["a", "b"], ["x", "y"], ["0", "1"], ["1", "2"]];

pub(super) struct Name {
    /// In lower case: `FromNodeId` and `from_node_id` have the same.
    words: Vec<String>,
}

impl Name {
    pub fn new(text: &str) -> Self {
        let characters: Vec<_> = text.chars().collect();
        let words = characters.chunk_by(|a, b| {
            (a.is_numeric() && b.is_numeric())
                || (a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase()))
        });
        let words = words.filter(|word| word[0].is_alphanumeric()).map(|word| String::from_iter(word).to_lowercase());
        Self { words: words.collect() }
    }

    /// Whether it says only that this is the source (0) or the target (1), as `to` and `SrcID` do, but not `total`.
    pub fn is_end(&self, end: usize) -> bool {
        let is_filler =
            |rest: &str| FILLERS.iter().fold(rest, |rest, filler| rest.strip_prefix(filler).unwrap_or(rest)).is_empty();
        let joined = self.words.concat();
        ENDS[end].iter().any(|word| joined.strip_prefix(word).or(joined.strip_suffix(word)).is_some_and(is_filler))
    }

    /// Whether it names that end among other words, as `source_user` does, but not `from_date`.
    pub fn mentions_end(&self, end: usize) -> bool {
        self.is_end(end) || (self.has_any(ENDS[end]) && !self.has_any(&MEASURES))
    }

    pub fn is_attribute(&self) -> bool {
        self.has_any(&MEASURES) || (self.has_any(&LABELS) && !self.mentions_end(0) && !self.mentions_end(1))
    }

    /// Whether it is what pandas or R calls a column that only numbers the rows.
    pub fn is_index(&self) -> bool {
        self.words.first().is_none_or(|first| first == "unnamed") || self.words == ["level", "0"]
    }

    pub fn may_be_index(&self) -> bool {
        INDICES.contains(&&*self.words.concat())
    }

    pub fn is_id(&self) -> bool {
        self.words == ["id"]
    }

    /// Whether the two are the usual names of an edge's ends, as `node_1` and `node_2`, or `u` and `v`.
    pub fn pairs_with(&self, other: &Self) -> bool {
        let (Some((one, stem)), Some((two, other_stem))) = (self.words.split_last(), other.words.split_last()) else {
            return false;
        };
        stem == other_stem
            && (PAIRS.contains(&[one, two]) || (!stem.is_empty() && PAIRED_ENDINGS.contains(&[one, two])))
    }

    fn has_any(&self, words: &[&str]) -> bool {
        self.words.iter().any(|word| words.contains(&word.as_str()))
    }
}
