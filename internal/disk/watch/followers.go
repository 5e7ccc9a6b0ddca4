package watch

import (
	"slices"
	"strings"
)

// maxFew is the most followers that are kept in a slice. That is much smaller than
// a map, and enough for the directory of one tenant.
const maxFew = 8

// followers are the tasks that follow the entries of one directory.
type followers struct {
	few  []follower
	many map[string]map[*Task]struct{} // by name
}

type follower struct {
	name string
	task *Task
}

func (f *followers) join(name string, t *Task) {
	if len(f.few) < maxFew {
		f.few = append(f.few, follower{name, t})
		return
	}
	if f.many == nil {
		f.many = make(map[string]map[*Task]struct{})
	}
	if f.many[name] == nil {
		f.many[name] = make(map[*Task]struct{})
	}
	f.many[name][t] = struct{}{}
}

// leave removes a follower, and reports whether the directory has no followers left.
func (f *followers) leave(name string, t *Task) bool {
	f.few = slices.DeleteFunc(f.few, func(other follower) bool { return other == follower{name, t} })
	delete(f.many[name], t)
	if len(f.many[name]) == 0 {
		delete(f.many, name)
	}
	return f.isEmpty()
}

func (f *followers) isEmpty() bool { return len(f.few)+len(f.many) == 0 }

// follows reports whether an event for a name may concern any task. It ignores kubelet's names, such as
// ..data, since they are not regular files.
func (f *followers) follows(name string) bool {
	isFor := func(other follower) bool { return other.name == name || other.name == "" }
	return !strings.HasPrefix(name, "..") && (len(f.many[name])+len(f.many[""]) > 0 || slices.ContainsFunc(f.few, isFor))
}

// notify runs the tasks that follow a name.
func (f *followers) notify(name string, event Event) {
	for _, follower := range f.few {
		if follower.name == name {
			follower.task.notify(event)
		}
	}
	for t := range f.many[name] {
		t.notify(event)
	}
}

func (f *followers) notifyAll() {
	for _, follower := range f.few {
		follower.task.notify(Event{})
	}
	for name := range f.many {
		f.notify(name, Event{})
	}
}

func (t *Task) notify(event Event) {
	if t.onEvent != nil {
		t.onEvent(event)
	}
	if event.Renamed {
		t.SetRenamed(event.Name)
	} else {
		t.renamed.Store(nil)
	}
	t.pool.submit(t, Notified, true, nil)
}
