//! Ranges of a source table's pages.

/// The pages from `first` to just before `end`. A table's last range has no end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pages {
    pub first: u64,
    pub end: Option<u64>,
}

impl Pages {
    pub const ALL: Pages = Pages {
        first: 0,
        end: None,
    };

    /// An SQL condition for the rows on these pages.
    pub fn condition(self) -> String {
        let first = self.first;
        match self.end {
            Some(end) => format!("ctid >= '({first},0)' and ctid < '({end},0)'"),
            None if first > 0 => format!("ctid >= '({first},0)'"),
            None => "true".to_owned(),
        }
    }

    fn end_or_max(self) -> u64 {
        self.end.unwrap_or(u64::MAX)
    }

    /// The same pages in order, as few ranges as can be.
    pub fn merged(mut ranges: Vec<Pages>) -> Vec<Pages> {
        ranges.sort_unstable();
        let mut merged: Vec<Pages> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if range.end_or_max() <= last.end_or_max() => {}
                Some(last) if range.first <= last.end_or_max() => last.end = range.end,
                _ => merged.push(range),
            }
        }
        merged
    }

    /// What is left of these pages without `taken`, which are [merged](Pages::merged).
    pub fn without(self, taken: &[Pages]) -> Vec<Pages> {
        let mut left = Vec::new();
        let mut first = self.first;
        for range in taken.iter().filter(|range| range.first < self.end_or_max()) {
            if first < range.first {
                let end = Some(range.first);
                left.push(Pages { first, end });
            }
            first = first.max(range.end_or_max());
        }
        if first < self.end_or_max() {
            left.push(Pages { first, ..self });
        }
        left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(ranges: &[Pages], page: u64) -> usize {
        let has_page = |range: &&Pages| (range.first..range.end_or_max()).contains(&page);
        ranges.iter().filter(has_page).count()
    }

    #[test]
    fn each_page_is_either_taken_or_left_and_only_once() {
        let ends = |first| (first + 1..5).map(Some).chain([None]);
        let with_ends = |first| ends(first).map(move |end| Pages { first, end });
        let all: Vec<Pages> = (0..5).flat_map(with_ends).collect();
        for (one, other) in all
            .iter()
            .flat_map(|one| all.iter().map(move |other| (*one, *other)))
        {
            let taken = Pages::merged(vec![one, other]);
            for whole in &all {
                let left = whole.without(&taken);
                for page in 0..7 {
                    let is_taken = covers(&[one, other], page) > 0;
                    assert_eq!(covers(&taken, page), usize::from(is_taken));
                    let is_left = covers(&[*whole], page) == 1 && !is_taken;
                    assert_eq!(covers(&left, page), usize::from(is_left));
                }
            }
        }
    }
}
