package trust

import (
	"slices"
	"strings"
	"testing"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

func (last PatternFile) afterText(text string, isDeny bool) PatternFile {
	return last.Update(certfile.File{Name: "list", Data: []byte(text)}, isDeny)
}

// written returns the patterns in force, sorted and in their normal form.
func (last PatternFile) written() (texts []string) {
	if last.InForce != nil {
		for p := range last.InForce.set {
			texts = append(texts, p.String())
		}
	}
	slices.Sort(texts)
	return texts
}

func (last PatternFile) reason() fault.Reason {
	if last.Fault == nil {
		return ""
	}
	return last.Fault.Reason
}

func TestPatternFileSyntax(t *testing.T) {
	both := []string{"a.test", "cn:ann"}
	for name, test := range map[string]struct {
		text string
		want []string
	}{
		"no final newline":          {"a.test\ncn:ann", both},
		"CRLF":                      {"a.test\r\ncn:ann\r\n", both},
		"CR":                        {"# staff\ra.test\rcn:ann\r", both},
		"a byte-order mark":         {"\ufeffcn:ann\na.test\n", both},
		"two such files joined":     {"\ufeffa.test\n\ufeffcn:ann\n", both},
		"UTF-16":                    {"\xff\xfec\x00n\x00:\x00a\x00\r\x00\n\x00", []string{"cn:a"}},
		"spaces and blank lines":    {"\n  a.test\t\n \n\tcn:ann \n\n", both},
		"repeats":                   {"a.test\nA.TEST\ncn:ann\nCN:ann\n", both},
		"comments":                  {"#b.test\n  # c.test\na.test # d.test\ncn:ann\t#e\n", both},
		"a comment in Latin-1":      {"a.test # M\xfcller\ncn:ann\n", both},
		"only a comment":            {"# no one", nil},
		"a # that follows no space": {"cn:c#\nhttps://a.test/#x\n", []string{"cn:c#", "https://a.test/#x"}},
		"a space in a value":        {"cn:Ann Lee # staff\n", []string{"cn:Ann Lee"}},
	} {
		t.Run(name, func(t *testing.T) {
			file := PatternFile{}.afterText(test.text, true)
			if file.InForce == nil {
				t.Fatalf("it is not in force: %v", file.Fault)
			}
			if got := file.written(); !slices.Equal(got, test.want) {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestFaultOfABadLine(t *testing.T) {
	for _, line := range []string{"hunter2", "hunter2 a.test", "serial:hunter2", "a.test,hunter2.test", "spiffe://td/hunter2/", "https://a.test/%hunter2"} {
		for name, newline := range map[string]string{"LF": "\n", "CRLF": "\r\n"} {
			t.Run(line+" "+name, func(t *testing.T) {
				file := PatternFile{}.afterText(strings.Join([]string{"# staff", "", "a.test", line, "also bad"}, newline), true)
				if file.reason() != fault.Malformed {
					t.Fatalf("the fault is %v, want malformed", file.Fault)
				}
				if message := file.Fault.Message("/m"); !strings.Contains(message, "line 4") {
					t.Errorf("the message lacks the line's number: %s", message)
				}
				if message := file.Fault.Message("/m"); strings.Contains(message, "hunter2") {
					t.Errorf("the message quotes the line: %s", message)
				}
				if (PatternFiles{Deny: file}).Fatal() == nil {
					t.Error("a new mount would start with it")
				}
			})
		}
	}
}

func TestPatternFileAfterASoundOne(t *testing.T) {
	text := func(text string) certfile.File { return certfile.File{Name: "list", Data: []byte(text)} }
	old, next, both := []string{"cn:ann"}, []string{"cn:bob"}, []string{"cn:ann", "cn:bob"}
	for name, test := range map[string]struct {
		file        certfile.File
		reason      fault.Reason
		peers, deny []string
	}{
		"the same":       {text("cn:ann"), "", old, old},
		"another":        {text("cn:bob"), "", next, next},
		"only a comment": {text("#"), "", nil, nil},
		"no bytes":       {text(""), fault.Empty, old, old},
		"blank":          {text("\ufeff \r\n\t"), fault.Empty, old, old},
		"missing":        {certfile.File{Fault: fault.New(fault.Missing, "list", "is gone")}, fault.Missing, old, old},
		"a bad line":     {text("bad line\ncn:bob"), fault.Malformed, next, both},
		"only bad lines": {text("bad line"), fault.Malformed, nil, old},
	} {
		for option, want := range map[string][]string{"peers_file": test.peers, "deny_file": test.deny} {
			t.Run(option+" "+name, func(t *testing.T) {
				isDeny := option == "deny_file"
				sound := PatternFile{}.afterText("cn:ann", isDeny)
				file := sound.Update(test.file, isDeny)
				if got := file.written(); !slices.Equal(got, want) {
					t.Errorf("in force are %q, want %q", got, want)
				}
				if file.reason() != test.reason {
					t.Errorf("the fault is %v, want %q", file.Fault, test.reason)
				}
				if got := sound.written(); !slices.Equal(got, old) {
					t.Errorf("the patterns that handshakes may still read became %q", got)
				}
				if f := file.afterText("cn:ann", isDeny).Fault; f != nil {
					t.Errorf("when the sound file is back, the fault is %v", f)
				}
			})
		}
	}
}

func FuzzPatterns(f *testing.F) {
	for _, seed := range []string{
		"\ufeff# staff\r\n a.test # one\r\n*.b.test\n", "cn:Ann Lee\nOU:ops\nserial:00:4A\n4a009f94", "\xff\xfea\x00.\x00b\x00", " \n",
		"spki:" + strings.Repeat("ab", 32), "spiffe://td/ns/*\nhttps://a.test/#x\nann@A.test\n::ffff:10.0.0.7\nfd00::7",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := parsePattern(text); err == nil {
			if again, err := parsePattern(p.String()); again != p {
				t.Errorf("%q is written as %q, which reads as %q: %v", text, p, again, err)
			}
		}

		asPeers, asDeny := PatternFile{}.afterText(text, false), PatternFile{}.afterText(text, true)
		if (asDeny.InForce == nil) == (asDeny.Fault == nil) {
			t.Errorf("a new file has the patterns %v and the fault %v", asDeny.InForce, asDeny.Fault)
		}
		if asDeny.Fault == nil && !slices.Equal(asDeny.written(), asPeers.written()) {
			t.Errorf("it denies %q, but admits %q", asDeny.written(), asPeers.written())
		}
		later := PatternFile{}.afterText("cn:denied", true).afterText(text, true)
		if later.Fault != nil && !slices.Contains(later.written(), "cn:denied") {
			t.Errorf("a denial was lifted despite the fault %v", later.Fault)
		}
	})
}
