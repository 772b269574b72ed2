//! Which changes a diff lists and an apply takes.

use super::*;

const GITIGNORE: Scope = Scope { paths: &[], excludes: &[], gitignore: true, keep_owners: false };

#[test]
fn patterns_leave_the_same_paths_out_of_a_diff_and_an_apply() {
    let staged = Staged::new("mkdir -p lib/build");
    staged.inside("mkdir build; touch a.log keep.log build/x lib/b.log lib/build/y");
    for (patterns, expected) in [
        (&["*.log", "!keep.log"][..], "build build/x keep.log lib/build/y"),
        (&["build/"], "a.log keep.log lib/b.log"),
        (&["\u{feff}build/\r"], "a.log keep.log lib/b.log"),
        (&["./build", "*.log"], "lib/build/y"),
        (&["/src/build", "lib/*.log"], "a.log keep.log lib/build/y"),
        (&["/src"], ""),
    ] {
        let excludes: Vec<Exclude> = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
        let scope = Scope { excludes: &excludes, ..Scope::default() };
        assert_eq!(staged.listed(scope).join(" "), expected);
        let report = staged.apply(ApplyOptions { scope, dry_run: true, ..ApplyOptions::default() });
        assert_eq!(applied(&report).join(" "), expected);
    }
    assert!(["", "#a", "a\nb", "/"].iter().all(|pattern| pattern.parse::<Exclude>().is_err()));
}

#[test]
fn a_directory_stays_if_a_file_in_it_is_left_out() {
    let staged = Staged::new("mkdir -p gone/deep replaced; touch gone/{a,deep/b.log} replaced/{a,b.log}");
    staged.inside("rm -r gone replaced; touch replaced");
    let scope = Scope { excludes: &["*.log".parse().unwrap()], ..Scope::default() };
    assert_eq!(applied(&staged.apply(ApplyOptions { scope, ..ApplyOptions::default() })), ["gone/a"]);
    assert_eq!(staged.on_host("find * -type f | sort | xargs"), "gone/deep/b.log replaced/a replaced/b.log");
}

#[test]
fn what_git_ignores_is_left_out_however_the_file_is_saved() {
    let staged = Staged::new(&format!(
        r"printf '*.o\n# note\n/top\nbuild/\n!keep.o\ndocs/**/*.html\nindex' > .gitignore; mkdir -p sub build docs/a
        printf '!*.o\n*.tmp\n' > sub/.gitignore; touch build/tracked; {COMMIT_ALL}; git add -f build; git commit -qm more
        echo private >> .git/info/exclude"
    ));
    staged.inside("tee a.o keep.o top sub/{top,b.o,c.tmp} d.tmp build/{new,tracked} docs/a/{x.html,x.md} private index <<< new");
    let expected = staged.inside("git --no-optional-locks status --porcelain -uall | cut -c4- | sort");
    assert_eq!(expected.lines().count(), 6);
    staged.on_host("cp .gitignore ../clean");
    for save in [
        "cat",
        r"sed 's/$/\r/'",
        r"sed '1s/^/\xef\xbb\xbf/; s/$/\r/'",
        r"sed 's/$/  /'",
        r"sed 's/$/\r/' | iconv -t UTF-16",
    ] {
        staged.on_host(&format!("cat ../clean | {save} > .gitignore"));
        assert_eq!(staged.listed(GITIGNORE).join("\n"), expected, "{save}");
    }
}

#[test]
fn the_sandboxs_own_ignore_rules_hide_nothing() {
    let staged = Staged::new(&format!("echo '*.o' > .gitignore; {COMMIT_ALL}"));
    staged.inside(
        "mkdir sub; echo '*' | tee .gitignore sub/.gitignore > .git/info/exclude; touch evil sub/evil a.o",
    );
    let expected = [".git/info/exclude", ".gitignore", "evil", "sub", "sub/.gitignore", "sub/evil"];
    assert_eq!(staged.listed(GITIGNORE), expected);
    assert_eq!(
        applied(&staged.apply(ApplyOptions { scope: GITIGNORE, ..ApplyOptions::default() })),
        expected
    );
}

#[test]
fn a_listing_pairs_equal_files_by_their_names() {
    let staged = Staged::new("mkdir old; echo same | tee old/a > old/b; touch old/empty");
    staged.inside("mkdir new; mv old/b old/empty new; mv old/a new/z");
    let (entries, _) = staged.diff(DiffOptions::default());
    let renames = entries.iter().filter_map(|entry| Some((entry.renamed_from.as_deref()?, &*entry.path)));
    assert_eq!(Vec::from_iter(renames), [("/src/old/b", "/src/new/b"), ("/src/old/a", "/src/new/z")]);
}

#[test]
fn a_file_that_the_host_has_only_touched_is_no_conflict() {
    let staged = Staged::new("echo old | tee touched rewritten deleted > edited; ln -s a link");
    staged.inside("echo new | tee touched rewritten > edited; rm deleted; ln -sfn b link");
    staged.on_host(
        "touch -d yesterday touched deleted; sed -i '' rewritten; ln -sfn a link; echo OLD > edited",
    );
    let error = staged.try_apply(ApplyOptions::default()).unwrap_err();
    assert!(matches!(&error, Error::Conflicts(paths) if paths == &[PathBuf::from("/src/edited")]), "{error}");
    staged.on_host("echo old > edited");
    assert_eq!(applied(&staged.apply_all()), ["deleted", "edited", "link", "rewritten", "touched"]);
}

#[test]
fn a_refreshed_index_is_no_conflict_and_a_changed_one_is() {
    for (format, version) in [("sha1", 2), ("sha1", 4), ("sha256", 3)] {
        let staged = Staged::new(&format!(
            "git init -q --object-format {format}; mkdir d; echo 1 | tee a d/b > d/c; git add -A; git commit -qm first
            git update-index --skip-worktree d/c; git update-index --index-version {version}"
        ));
        staged.inside("echo 2 > a; git commit -qam second");
        let refresh =
            "cp .git/index ..; touch -d '1 hour ago' a; git status -s; ! cmp -s .git/index ../index";
        staged.on_host(refresh);
        staged.on_host("echo mine > d/b; git add d/b");
        let error = staged.try_apply(ApplyOptions::default()).unwrap_err().to_string();
        assert!(error.contains("the host has changed /src/.git/index meanwhile"), "{error}");

        staged.on_host("git checkout -q HEAD d/b");
        staged.apply_all();
        assert_eq!(
            staged.on_host("git fsck --no-dangling; git status -s; git log --format=%s"),
            "second\nfirst"
        );
    }
}

#[test]
fn what_the_sandbox_has_not_changed_leaves_the_hosts_later_work_alone() {
    let staged = Staged::new(&format!("mkdir d; echo 1 | tee a b > d/c; {COMMIT_ALL}"));
    staged.inside(": >> b; : >> d/c; git status -s; echo 2 > a; test -f ../upper/.git/index");
    assert_eq!(unapplied::count(&staged.read(&[], Some(0))).unwrap(), 1);
    assert_eq!(applied(&staged.apply_all()), ["a"]);

    staged.on_host("echo 3 | tee a > b; git rm -qr d; git commit -qam mine");
    assert_eq!(unapplied::count(&staged.read(&[], Some(0))).unwrap(), 0);
    staged.inside("touch new");
    assert_eq!(staged.listed(Scope::default()), ["new"]);
    assert_eq!(applied(&staged.apply_all()), ["new"]);
    assert_eq!(staged.on_host("git status -s"), "?? new");
}

#[test]
fn a_baseline_in_the_first_format_still_tells_conflicts() {
    use std::os::unix::fs::MetadataExt;
    let staged = Staged::new("echo old | tee a > b");
    let mut bytes = b"smolder-survey-1\n".to_vec();
    for name in ["a", "b"] {
        let file = fs::metadata(staged.path("host").join(name)).unwrap();
        let nanos = |seconds: i64, nanos: i64| (seconds * 1_000_000_000 + nanos).cast_unsigned();
        let stamp = [
            file.mode().into(),
            4,
            nanos(file.mtime(), file.mtime_nsec()),
            nanos(file.ctime(), file.ctime_nsec()),
        ];
        bytes.extend(format!("/src/{name}\0").bytes().chain(stamp.into_iter().flat_map(u64::to_le_bytes)));
    }
    fs::write(staged.path("baseline"), bytes).unwrap();
    staged.inside("echo new | tee a > b");
    staged.on_host("echo mine > b");
    let scope = Scope { paths: &["/src/a".into()], ..Scope::default() };
    assert_eq!(applied(&staged.apply(ApplyOptions { scope, ..ApplyOptions::default() })), ["a"]);
    assert!(matches!(staged.try_apply(ApplyOptions::default()), Err(Error::Conflicts(_))));
}
